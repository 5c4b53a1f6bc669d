package doctor

import (
	"bytes"
	"context"
	"errors"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/cuda"
)

type machine struct{ ncclPath string }

// ThisMachine returns the real machine. The path is as for [nccl.Load].
func ThisMachine(ncclPath string) Machine { return machine{ncclPath} }

func (machine) Driver() (cuda.Version, int, error) {
	driver, err := cuda.Load()
	if err != nil {
		return 0, 0, err
	}
	return driver.Version(), driver.Count(), nil
}

func (machine) GPU(ctx context.Context, ordinal int) (info device.Info, available device.Size, err error) {
	m, err := segalloc.Open(segalloc.CUDA, ordinal)
	if err != nil {
		return info, 0, err
	}
	defer func() { err = errors.Join(err, m.Close()) }()
	if available, err = m.Device().Available(); err != nil {
		return info, 0, err
	}
	b, err := filled(m.DefaultStream(), m, 64, 0x5a)
	if err == nil {
		err = expect(ctx, m.DefaultStream(), b, bytes.Repeat([]byte{0x5a}, 64))
	}
	return m.Device().Info(), available, err
}

func (m machine) NCCL() (Library, error) {
	lib, err := nccl.Load(m.ncclPath)
	if err != nil {
		return Library{}, err
	}
	return Library{lib.Path(), lib.Version(), lib.CanRevoke(), lib.TermsOn}, nil
}

func filled(s *alloc.Stream, m *segalloc.Memory, size device.Size, value byte) (alloc.Block, error) {
	b, err := m.Alloc(size, s)
	if err != nil {
		return b, err
	}
	return b, s.Fill(b, value)
}

func expect(ctx context.Context, s *alloc.Stream, b alloc.Block, want []byte) error {
	got := make([]byte, len(want))
	if err := s.Download(ctx, got, b); err != nil {
		return err
	}
	if !bytes.Equal(got, want) {
		return errors.New("the bytes read back are wrong")
	}
	return nil
}
