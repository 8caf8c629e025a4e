package image

import "sync"

// maxPacked bounds the memory of packedLayers at a few MiB.
const maxPacked = 10_000

// packedLayer describes a stored layer as it leaves the store.
type packedLayer struct {
	blob   descriptor
	diffID string
}

type packedKey struct {
	id      string
	gzipped bool
}

// packedLayers spares a base being read again for each image on it.
type packedLayers struct {
	mu    sync.Mutex
	known map[packedKey]packedLayer
}

func (p *packedLayers) get(key packedKey) (packedLayer, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	layer, ok := p.known[key]
	return layer, ok
}

func (p *packedLayers) put(key packedKey, layer packedLayer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.known == nil || len(p.known) == maxPacked {
		p.known = map[packedKey]packedLayer{}
	}
	p.known[key] = layer
}
