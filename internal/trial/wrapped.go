package trial

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/traffic/loadgen"
	"github.com/bucketwarm/bucketwarm/internal/wrap"
)

// Wrapped is an external engine. Its Env and its command's environment are set for each start.
type Wrapped wrap.Options

// Start implements [Engine]. An external engine does not say when a compile begins, so the clock
// cannot be paused for it. It is warmed for the recording too, unless VLLM_SKIP_WARMUP says otherwise.
func (w Wrapped) Start(ctx context.Context, environ []string, _ *loadgen.Clock) (_ Instance, err error) {
	environ = withDefault(environ, "VLLM_SKIP_WARMUP", "false")
	if w.Env, err = configfiles.ParseEnv(environ); err != nil {
		return nil, err
	}
	w.Command.Env, w.Strict = environ, true
	instance := &external{}
	defer func() {
		if err != nil {
			err = errors.Join(err, instance.Close())
		}
	}()
	if !w.Env.Calibrate { // the steps give the padding
		if instance.scratch, err = os.MkdirTemp(w.Env.StateDir, "bucketwarm-"); err != nil {
			return nil, err
		}
		w.Env.RecordPath = filepath.Join(instance.scratch, "measured.usage.csv")
	}
	if instance.Run, err = wrap.Start(ctx, wrap.Options(w)); err != nil {
		return nil, err
	}
	return instance, instance.WaitReady(ctx)
}

// withDefault leaves one entry for name: the last that has a value, or else the given one.
func withDefault(environ []string, name, value string) []string {
	others := slices.DeleteFunc(slices.Clone(environ), func(entry string) bool {
		given, ok := strings.CutPrefix(entry, name+"=")
		if ok && given != "" {
			value = given
		}
		return ok
	})
	return append(others, name+"="+value)
}

type external struct {
	*wrap.Run
	scratch string
}

func (e *external) Close() (err error) {
	if e.Run != nil {
		err = e.Run.Close()
	}
	return errors.Join(err, os.RemoveAll(e.scratch))
}
