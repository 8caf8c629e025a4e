package bulkhead

// Snapshot describes one stored snapshot.
func (e *Engine) Snapshot(name string) (Snapshot, error) { return e.inner().Snapshot(name) }

// Snapshots lists the stored snapshots, oldest first. If some cannot be read, it
// returns the others along with the error.
func (e *Engine) Snapshots() ([]Snapshot, error) { return withoutTemplates(e.inner().Snapshots()) }

// RemoveSnapshot removes a snapshot, and frees the layers that nothing else uses.
// Sandboxes that were made from it go on.
func (e *Engine) RemoveSnapshot(name string) error { return e.inner().RemoveSnapshot(name) }

// CreateVolume makes an empty volume, which any user in a guest can write to.
func (e *Engine) CreateVolume(v Volume) (Volume, error) { return e.inner().CreateVolume(v) }

// Volumes lists the volumes by name. If some cannot be read, it returns the
// others along with the error.
func (e *Engine) Volumes() ([]Volume, error) { return e.inner().Volumes() }

// RemoveVolume removes a volume and all that it holds. It returns [ErrInUse] if a
// sandbox has it, running or suspended.
func (e *Engine) RemoveVolume(name string) error { return e.inner().RemoveVolume(name) }
