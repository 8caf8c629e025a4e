package engine

import "github.com/bulkhead-vm/bulkhead/guest/protocol"

// Environ returns the variables that the engine would give a command now, as NAME=VALUE. The
// last of a name wins.
func (s *Sandbox) Environ() ([]string, error) {
	command, err := s.current().complete(protocol.Command{})
	if err != nil {
		return nil, err
	}
	return protocol.Convert[string](command.Env), nil
}
