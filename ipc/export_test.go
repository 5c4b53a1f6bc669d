package ipc

// BatchSize is how many descriptors go in one message.
const BatchSize = batchSize

// WithWrongPassword returns a handle that differs from h only in its password.
func WithWrongPassword(h Handle) Handle {
	fields, _ := h.decode()
	fields.Password[0]++
	return fields.encode()
}

// Remembered returns how many blocks an exporter that has exported one has in its table.
func (e *Exporter) Remembered() int { return len(e.server.exports.numbers) }
