package vmm

import (
	"slices"
	"sync"
)

// ConsoleSize is how much of the end of its console a machine keeps.
const ConsoleSize = 16 << 10

// From linux/serial_reg.h.
const (
	uartTX  = 0
	uartIER = 1
	uartIIR = 2
	uartLCR = 3
	uartMCR = 4
	uartLSR = 5
	uartMSR = 6

	ierTHRI  = 0x02
	iirNoInt = 0x01
	iirTHRI  = 0x02
	lcrDLAB  = 0x80
	mcrLoop  = 0x10
	lsrIdle  = 0x60 // UART_LSR_TEMT | UART_LSR_THRE
	msrReady = 0xb0 // UART_MSR_DCD | UART_MSR_DSR | UART_MSR_CTS
)

type serialState struct {
	Registers [8]byte
	Divisor   [2]byte
	Pending   byte // iirTHRI, until the guest has seen the interrupt
}

// serial is a 16450 UART that only transmits, into a ring.
type serial struct {
	interrupt func()

	mu    sync.Mutex
	state serialState
	ring  []byte // grows to ConsoleSize
	next  int
}

func (s *serial) access(register int, write bool, data []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i := range data {
		if write {
			s.write(register, data[i])
		} else {
			data[i] = s.read(register)
		}
	}
}

func (s *serial) latched(register int) bool {
	return register <= uartIER && s.state.Registers[uartLCR]&lcrDLAB != 0
}

func (s *serial) write(register int, value byte) {
	r := &s.state.Registers
	switch {
	case s.latched(register):
		s.state.Divisor[register] = value
		return
	case register == uartIER:
		r[uartIER] = value & 0x0f
	case register != uartTX:
		r[register] = value
		return
	case r[uartMCR]&mcrLoop != 0:
	case len(s.ring) < ConsoleSize:
		s.ring = append(s.ring, value)
	default:
		s.ring[s.next] = value
		s.next = (s.next + 1) % ConsoleSize
	}
	// The transmitter is empty again at once.
	s.state.Pending = 0
	if r[uartIER]&ierTHRI != 0 {
		s.state.Pending = iirTHRI
		s.interrupt()
	}
}

func (s *serial) read(register int) byte {
	r := &s.state.Registers
	switch {
	case s.latched(register):
		return s.state.Divisor[register]
	case register == uartIIR && s.state.Pending != 0:
		s.state.Pending = 0
		return iirTHRI
	case register == uartIIR:
		return iirNoInt
	case register == uartLSR:
		return lsrIdle
	case register == uartMSR:
		return msrReady
	}
	return r[register]
}

func (s *serial) tail() []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Concat(s.ring[s.next:], s.ring[:s.next])
}

func (s *serial) save() serialState {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.state
}

func (s *serial) restore(state serialState) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.state = state
	if state.Pending != 0 {
		s.interrupt()
	}
}
