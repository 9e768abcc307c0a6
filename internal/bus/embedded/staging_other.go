//go:build !linux

package embedded

import "errors"

func (s *Server) stageInMemory([]string) error { return errors.ErrUnsupported }
