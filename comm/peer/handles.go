package peer

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/share"
)

// handleSet is a rank's handles for one route: its segments', then its signal page's if it has one.
type handleSet []device.Handle

func (p handleSet) close() error { return share.Close(p) }

// offer tells the other ranks how to get a rank's handles.
type offer struct {
	Reach    device.Route  // the furthest that it has not been refused
	Segments []device.Size // the size of each
	Page     device.Size   // 0 if it has none
	Key      string        // in directHandles
	Server   address
	Fabric   [][64]byte // by segment
}

// blank returns the handles that the offer describes, without what carries the memory.
func (o offer) blank(r device.Route) (p handleSet) {
	for _, size := range o.Segments {
		p = append(p, device.Handle{Route: r, Size: size})
	}
	if o.Page != 0 && r != device.ByFabric {
		p = append(p, device.Handle{Route: r, Size: o.Page, Host: true})
	}
	return p
}

// size returns the size of all the segments together.
func (o offer) size() (total device.Size) {
	for _, size := range o.Segments {
		total += size
	}
	return total
}

// directHandles has, by key, the direct handles of the ranks that are inside Map. Ranks
// of one process have nothing else in common but bytes.
var directHandles sync.Map

// refused reports whether err is a reason to do without r, and logs it. A fabric that is
// not set up fails in many ways, so there only the device's own failures are errors.
func (s *setup) refused(r device.Route, err error) bool {
	fatal := errors.Is(err, device.ErrOutOfMemory) || errors.Is(err, device.ErrFault) || errors.Is(err, device.ErrClosed)
	if !errors.Is(err, errors.ErrUnsupported) && (r != device.ByFabric || fatal) {
		return false
	}
	s.alloc.Logger().Info("peer buffer does without a route", "route", r.String(), "reason", err)
	return true
}

// export fills in s.offer, for the routes that some rank needs.
func (s *setup) export() error {
	s.exports = map[device.Route]handleSet{}
	for _, seg := range s.segments {
		s.offer.Segments = append(s.offer.Segments, seg.Size)
	}
	for r := device.Direct; r <= device.ByFabric && s.sharer != nil; r++ {
		if s.layout.uses(s.rank, r) {
			if err := s.exportBy(r); err != nil {
				if s.refused(r, err) {
					return nil
				}
				return err
			}
		}
		s.offer.Reach = r
	}
	return nil
}

func (s *setup) exportBy(r device.Route) (err error) {
	var mappings []device.Ptr
	for _, seg := range s.segments {
		mappings = append(mappings, seg.Addr)
	}
	if s.page != nil && r != device.ByFabric {
		mappings = append(mappings, s.page.ptr)
	}
	for _, p := range mappings {
		h, err := s.sharer.Export(p, r)
		if err != nil {
			return err
		}
		s.exports[r] = append(s.exports[r], h)
		if h.Host {
			s.offer.Page = h.Size
		}
	}
	switch r {
	case device.Direct:
		s.offer.Key = rand.Text()
		directHandles.Store(s.offer.Key, s.exports[r])
	case device.ByDescriptor:
		if s.fdServer, err = newFDServer(s.exports[r]); err == nil {
			s.offer.Server = s.fdServer.address
		}
	case device.ByFabric:
		for _, h := range s.exports[r] {
			s.offer.Fabric = append(s.offer.Fabric, h.Fabric)
		}
	}
	return err
}

// endOffer ends the offer. What has been imported stays.
func (s *setup) endOffer() error {
	directHandles.Delete(s.offer.Key)
	if s.fdServer != nil {
		s.served = s.fdServer.close()
	}
	return s.exports[device.ByDescriptor].close()
}

// importAll maps what it can, and returns the furthest route that it has not been refused.
func (s *setup) importAll(ctx context.Context, offers []offer) (device.Route, error) {
	ctx, cancel := context.WithTimeout(ctx, s.group.Timeout())
	defer cancel()
	for r := device.Direct; r <= device.ByFabric; r++ {
		for rank, o := range offers {
			if s.layout.route(s.rank, rank) != r {
				continue
			}
			if err := s.importFrom(ctx, rank, r, o); err != nil {
				if err = fmt.Errorf("from rank %d: %w", rank, err); s.refused(r, err) {
					return r - 1, nil
				}
				return 0, err
			}
		}
	}
	return device.ByFabric, nil
}

func (s *setup) importFrom(ctx context.Context, rank int, r device.Route, o offer) (err error) {
	p := &s.peers[rank]
	handles := o.blank(r)
	switch r {
	case device.Direct:
		found, _ := directHandles.Load(o.Key)
		if handles, _ = found.(handleSet); handles == nil {
			return errors.New("it has given up")
		}
	case device.ByDescriptor:
		if p.conn, err = fetchDescriptors(ctx, o.Server, handles); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, handles.close()) }()
	case device.ByFabric:
		for i := range handles {
			handles[i].Fabric = o.Fabric[i]
		}
	}
	p.memory = share.NewSpan(s.alloc.Device(), o.size())
	if err = p.memory.Import(handles[:len(o.Segments)]); err != nil || !s.layout.copies(s.rank, rank) {
		return err
	}
	at, err := s.sharer.Import(handles[len(o.Segments)])
	if err == nil {
		p.page, err = viewPage(s.sharer, at, len(s.peers))
	}
	return err
}

// dropUnreachable unmaps what came by a route that another rank was refused.
func (s *setup) dropUnreachable() error {
	var errs []error
	for rank := range s.peers {
		if s.layout.route(s.rank, rank) == 0 {
			errs = append(errs, s.drop(&s.peers[rank]))
		}
	}
	return errors.Join(errs...)
}
