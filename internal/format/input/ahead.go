package input

import "io"

// ahead reads a stream in a goroutine of its own, so that unpacking overlaps decoding.
type ahead struct {
	filled chan stretch
	spare  chan []byte
	buffer []byte // that now is in
	now    stretch
}

type stretch struct {
	data []byte
	err  error // what follows it
}

func readAhead(r io.Reader) *ahead {
	const buffers = 4
	a := &ahead{filled: make(chan stretch, buffers), spare: make(chan []byte, buffers)}
	for range buffers {
		a.spare <- nil
	}
	go func() {
		defer close(a.filled)
		for buffer := range a.spare {
			if buffer == nil {
				buffer = make([]byte, windowSize)
			}
			n, err := 0, error(nil)
			for got := 0; n < len(buffer) && err == nil; n += got {
				got, err = r.Read(buffer[n:])
			}
			if a.filled <- (stretch{buffer[:n], err}); err != nil {
				return
			}
		}
	}()
	return a
}

func (a *ahead) Read(p []byte) (int, error) {
	if len(a.now.data) == 0 && a.now.err == nil {
		if a.buffer != nil {
			a.spare <- a.buffer
		}
		a.now = <-a.filled
		a.buffer = a.now.data
	}
	if len(a.now.data) == 0 {
		return 0, a.now.err
	}
	n := copy(p, a.now.data)
	a.now.data = a.now.data[n:]
	return n, nil
}

// stop returns once the goroutine has finished with the stream.
func (a *ahead) stop() {
	close(a.spare)
	for range a.filled { //nolint:revive // it waits for the close
	}
}
