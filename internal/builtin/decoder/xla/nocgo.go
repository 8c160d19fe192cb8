//go:build !cgo

package xla

import (
	"errors"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/device"
	"github.com/bucketwarm/bucketwarm/internal/builtin/decoder/model"
)

var errNoCgo = errors.New("this build has no xla backend, because loading a PJRT plugin needs cgo; " +
	"build with CGO_ENABLED=1, or use the cpu device")

// Plugin cannot be loaded in this build.
type Plugin struct{}

// Backend cannot be opened in this build.
type Backend interface {
	device.Backend[*model.Step, []float32]
	Close() error
}

// LoadPlugin says why it cannot.
func LoadPlugin(string) (*Plugin, error) { return nil, errNoCgo }

// OnHost is false.
func (*Plugin) OnHost() bool { return false }

// Open says why it cannot.
func (*Plugin) Open(*model.Model, bucketing.Limits, *string) (Backend, error) { return nil, errNoCgo }
