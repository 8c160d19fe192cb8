package trial

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"

	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/traffic/loadgen"
	"github.com/bucketwarm/bucketwarm/internal/wrap"
)

// Wrapped is an external engine. Its Env and its command's environment are set for each start.
type Wrapped wrap.Options

// Start implements [Engine]. An external engine does not say when a compile begins, so the clock
// cannot be paused for it. It is warmed for the recording too, unless VLLM_SKIP_WARMUP says otherwise.
func (w Wrapped) Start(ctx context.Context, environ []string, _ *loadgen.Clock) (Instance, error) {
	environ = with(environ, skipWarmupVariable, cmp.Or(lookup(environ, skipWarmupVariable), "false"))
	env, err := configfiles.ParseEnv(environ)
	if err != nil {
		return nil, err
	}
	instance := &wrappedInstance{}
	if !env.Calibrate {
		// A measured run records too, since its steps give the padding and the times.
		instance.scratch, err = os.MkdirTemp(env.StateDir, "bucketwarm-")
		if err != nil {
			return nil, err
		}
		env.RecordPath = filepath.Join(instance.scratch, "measured.usage.csv")
	}

	options := wrap.Options(w)
	options.Env = env
	options.Command.Env = environ
	options.Strict = true
	instance.Run, err = wrap.Start(ctx, options)
	if err == nil {
		err = instance.WaitReady(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, instance.Close())
	}
	return instance, nil
}

type wrappedInstance struct {
	*wrap.Run
	scratch string // a folder to remove at the end, or empty
}

func (i *wrappedInstance) Close() error {
	var err error
	if i.Run != nil {
		err = i.Run.Close()
	}
	return errors.Join(err, os.RemoveAll(i.scratch))
}
