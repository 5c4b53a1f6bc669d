// Package route finds the address at which a rank on another machine can reach this one.
package route

import (
	"fmt"
	"net"
	"net/netip"
)

// LocalAddress returns this machine's address on the way to a peer.
func LocalAddress(peer netip.AddrPort) (netip.Addr, error) {
	// To connect a datagram socket only looks the route up, and sends nothing.
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(peer))
	if err != nil {
		return netip.Addr{}, fmt.Errorf("finding the route to %v: %w", peer.Addr(), err)
	}
	return conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap(), conn.Close()
}
