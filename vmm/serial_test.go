package vmm

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestConsoleKeepsTheEndOfWhatWasSent(t *testing.T) {
	s := &serial{}
	put := func(register int, data ...byte) { s.access(register, true, data) }
	put(uartLCR, lcrDLAB)
	put(uartTX, 12)
	put(uartLCR, 3)
	put(uartMCR, mcrLoop)
	put(uartTX, 'x')
	put(uartMCR, 0)
	assert.Empty(t, s.tail(), "the divisor and a loopback test are not output")

	text := bytes.Repeat([]byte("seven.."), ConsoleSize/3)
	put(uartTX, text...)
	assert.Equal(t, text[len(text)-ConsoleSize:], s.tail())
}

func TestSerialInterruptSurvivesARestore(t *testing.T) {
	raised := 0
	s, restored := &serial{interrupt: func() { raised++ }}, &serial{interrupt: func() { raised += 10 }}
	s.access(uartIER, true, []byte{ierTHRI})
	restored.restore(s.save())
	assert.Equal(t, 11, raised)
	got := make([]byte, 2)
	restored.access(uartIIR, false, got)
	assert.Equal(t, []byte{iirTHRI, iirNoInt}, got)
}

func FuzzSerial(f *testing.F) {
	f.Add([]byte{8 | uartLCR, lcrDLAB, 8 | uartIER, 1, uartIER, 0, 8 | uartLCR, 0, 8 | uartIER, ierTHRI, 8 | uartTX, 'a', uartIIR, 0})
	f.Fuzz(func(t *testing.T, steps []byte) {
		s := &serial{interrupt: func() {}}
		for ; len(steps) >= 2; steps = steps[2:] {
			s.access(int(steps[0]&7), steps[0]&8 != 0, []byte{steps[1]})
		}
		require.EqualValues(t, lsrIdle, s.read(uartLSR), "a guest must never wait to send")
		require.LessOrEqual(t, len(s.tail()), ConsoleSize)
	})
}
