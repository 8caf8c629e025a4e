package api

// PushOptions says where an image goes, and as whom. The zero value pushes it under its own name.
type PushOptions struct {
	// Destination is the name that it gets, as [HOST/]NAME[:TAG].
	Destination string `json:"destination,omitempty"`
	// Username and Password log in to the registry. By default, Docker's config does. Through
	// a daemon that is the daemon's config, which a key uses only if it has been granted that.
	Username string `json:"username,omitempty"`
	Password string `json:"password,omitempty"`
	// Progress hears of each layer, and of the bytes sent in all. Total is 0.
	Progress func(ImageProgress) `json:"-"`
}
