package jailer

// layers is a set of defences. Only tests turn any off, to show that it is that
// layer which denies a thing.
type layers uint32

const (
	layerMountNS layers = 1 << iota // and the empty root in it
	layerPIDNS
	layerNetNS
	layerIPCNS
	layerUTSNS
	layerCgroupNS
	layerIDs
	layerGroups
	layerCapabilities
	layerNoNewPrivs
	layerEnvironment
	layerSession
	layerKeyring
	layerParentDeath
	layerDumpable
	layerLimits
	layerDescriptors
	layerFilter
)

// has is constant outside the host tests' build, so the compiler leaves no branch
// that skips a layer, whatever a Config or the orders say.
func (l layers) has(layer layers) bool { return canWeaken && l&layer != 0 }
