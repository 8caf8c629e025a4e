package bulkhead

import "github.com/bulkhead-vm/bulkhead/api"

// Errors about requests. Package api says what each means.
var (
	ErrInvalid        = api.ErrInvalid
	ErrHost           = api.ErrHost
	ErrFull           = api.ErrFull
	ErrDraining       = api.ErrDraining
	ErrClosed         = api.ErrClosed
	ErrState          = api.ErrState
	ErrNotFound       = api.ErrNotFound
	ErrExists         = api.ErrExists
	ErrInUse          = api.ErrInUse
	ErrLimit          = api.ErrLimit
	ErrUnresponsive   = api.ErrUnresponsive
	ErrWritableVolume = api.ErrWritableVolume
	ErrLost           = api.ErrLost
	ErrNoRemote       = api.ErrNoRemote
	ErrRemoteKey      = api.ErrRemoteKey
)

// Errors about commands. Package api says what each means.
var (
	ErrCommandNotFound = api.ErrCommandNotFound
	ErrCannotRun       = api.ErrCannotRun
	ErrDetached        = api.ErrDetached
)

// Errors about what is stored. Package api says what each means.
var (
	ErrKernel      = api.ErrKernel
	ErrCorrupt     = api.ErrCorrupt
	ErrVersion     = api.ErrVersion
	ErrCPU         = api.ErrCPU
	ErrStale       = api.ErrStale
	ErrRootChanged = api.ErrRootChanged
)

// Errors about images. A pull or an import that fails stores nothing. Package api says what each means.
var (
	ErrImageNotFound  = api.ErrImageNotFound
	ErrImageDenied    = api.ErrImageDenied
	ErrImageInUse     = api.ErrImageInUse
	ErrImageName      = api.ErrImageName
	ErrImagePlatform  = api.ErrImagePlatform
	ErrImageDigest    = api.ErrImageDigest
	ErrImageTruncated = api.ErrImageTruncated
	ErrImageLimit     = api.ErrImageLimit
	ErrRegistry       = api.ErrRegistry
)

// Causes for which a sandbox ends by itself. Package api says what each means.
var (
	ErrGuestPanic  = api.ErrGuestPanic
	ErrGuestReset  = api.ErrGuestReset
	ErrTripleFault = api.ErrTripleFault
	ErrKVM         = api.ErrKVM
	ErrFilterKill  = api.ErrFilterKill
	ErrHostMemory  = api.ErrHostMemory
	ErrHostRestart = api.ErrHostRestart
)
