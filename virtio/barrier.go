package virtio

// The driver changes ring indices while the device reads them, so each access must be
// one 16-bit instruction, and ordered as sections 2.7.7 to 2.7.13 of virtio 1.2 ask.
// sync/atomic has nothing that narrow, so each architecture has these in assembly.

// loadAcquire keeps later reads, such as of the entries that an index covers, after it.
func loadAcquire(b []byte) uint16 { return loadAcquire16((*[2]byte)(b)) }

// storeRelease keeps earlier reads and writes, such as of the buffers that an index
// hands back, before it.
func storeRelease(b []byte, v uint16) { storeRelease16((*[2]byte)(b), v) }

//go:noescape
func loadAcquire16(p *[2]byte) uint16

//go:noescape
func storeRelease16(p *[2]byte, v uint16)

// fence keeps a later load from passing an earlier store. Without it each side could
// miss the other's last update, and both would sleep.
func fence()
