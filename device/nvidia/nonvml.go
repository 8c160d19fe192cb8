//go:build !cgo || !linux

package nvidia

import (
	"fmt"

	"github.com/bucketwarm/bucketwarm/device"
)

// load gives the reason why there is no library, in the place where other builds give the library.
func load() error { return fmt.Errorf("%w: it needs a Linux build with CGO_ENABLED=1", ErrUnavailable) }

func list(missing error) ([]GPU, error) { return nil, missing }

func memory(missing error, _ *string) (device.Memory, error) { return device.Memory{}, missing }
