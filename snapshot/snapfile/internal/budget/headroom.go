package budget

func headroom() int64 { return 1 << 60 }
