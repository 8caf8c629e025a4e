package vsock

import (
	"slices"
	"time"
)

const (
	// packetCost is at least SKB_TRUESIZE(0). Linux charges that much of a
	// socket's window for each packet that it queues, in an account apart from
	// the bytes, and resets the stream if that overflows although credit remains.
	packetCost = 1024
	// maxInFlight bounds the record of packets, whatever window a guest claims.
	maxInFlight = 256

	firstPoll   = time.Millisecond
	slowestPoll = 500 * time.Millisecond
)

// credit is how much more the guest can take on a stream.
type credit struct {
	window, sent, retired uint32
	// ends holds the value of sent after each packet that is not yet retired.
	ends []uint32
}

func (c *credit) note(h header) {
	c.window, c.retired = h.bufAlloc, h.fwdCnt
	done := 0
	for done < len(c.ends) && c.sent-c.ends[done] >= c.sent-c.retired {
		done++
	}
	c.ends = slices.Delete(c.ends, 0, done)
}

func (c *credit) bytes() int { return int(c.window - min(c.sent-c.retired, c.window)) }

// crowded reports whether one more packet, however small, could be too many.
// Meanwhile the host's writes gather in the socket, to go as larger packets.
func (c *credit) crowded() bool {
	return len(c.ends) >= int(min(max(c.window/packetCost, 1), maxInFlight))
}

func (c *credit) spend(n uint32) {
	c.sent += n
	c.ends = append(c.ends, c.sent)
}

// poll paces the credit requests of a crowded stream. A guest need report its
// progress only when it is short of bytes, and it answers a request at once even
// if it has made none, so the device must ask again, ever less often.
type poll struct {
	wake    func()
	resting bool
	delay   time.Duration
	timer   *time.Timer
}

func (p *poll) rest() {
	p.resting, p.delay = true, min(max(2*p.delay, firstPoll), slowestPoll)
	p.timer = time.AfterFunc(p.delay, p.wake)
}

func (p *poll) stop() {
	if p.timer != nil {
		p.timer.Stop()
	}
	*p = poll{wake: p.wake}
}
