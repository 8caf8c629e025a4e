package daemon

import "context"

// Drain suspends every sandbox, and starts no more. Those that were running resume when
// this state folder's daemon next starts, with the time that they had left. A worker
// moves them to the others.
func (s *Server) Drain(ctx context.Context) error {
	s.log.Info("draining")
	drain := s.engine.Drain
	if s.worker != nil {
		drain = s.worker.drain
	}
	if err := drain(ctx); err != nil {
		s.log.Error("some sandboxes could not be drained", "error", err)
		return err
	}
	s.log.Info("drained")
	return nil
}

// HostIsGoingDown tells a service's stop at a shutdown from one at an upgrade, which come
// as the same signal.
func (s *Server) HostIsGoingDown() bool { return s.engine.Helper().HostIsGoingDown() }

func (s *Server) resumeDrained() {
	if err := s.engine.ResumeDrained(s.stopping); err != nil && s.stopping.Err() == nil {
		s.log.Error("some drained sandboxes could not be resumed", "error", err)
	}
}

func (s *Server) startDrain(c *call, _ *none) (none, error) { return none{}, s.Drain(c.ctx) }

func (s *Server) cancelDrain(c *call, _ *none) (none, error) {
	return none{}, s.engine.CancelDrain(c.ctx)
}
