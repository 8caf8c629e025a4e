//go:build host

package jailer

// Layers lets the host tests name the defences. They are in another package
// because the VMM's table imports this one.
type Layers = layers

const (
	MountNS      = layerMountNS
	PIDNS        = layerPIDNS
	NetNS        = layerNetNS
	IPCNS        = layerIPCNS
	UTSNS        = layerUTSNS
	CgroupNS     = layerCgroupNS
	IDs          = layerIDs
	Groups       = layerGroups
	Capabilities = layerCapabilities
	NoNewPrivs   = layerNoNewPrivs
	Environment  = layerEnvironment
	Session      = layerSession
	Keyring      = layerKeyring
	ParentDeath  = layerParentDeath
	Dumpable     = layerDumpable
	Rlimits      = layerLimits
	Descriptors  = layerDescriptors
	Filter       = layerFilter

	MaxSpawners = maxSpawners
)

// Without returns c with some layers off.
func (c Config) Without(off Layers) Config {
	c.off = off
	return c
}
