package wrap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/builtin"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/calibrate"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/adapter"
	"github.com/bucketwarm/bucketwarm/internal/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
)

// launch is one way to start the engine.
type launch struct {
	adapter.Recording
	// records means that the engine will report its steps.
	records bool

	// The rest is zero unless a bucket file is applied.
	file   *configfiles.File
	rules  bucketing.Rules
	choice calibrate.Choice
}

// hasWork reports whether env asks for anything to be applied or recorded.
func hasWork(env configfiles.Env) bool {
	return env.Calibrate || env.BucketPath != "" || env.RecordPath != ""
}

// inspect understands the command as far as this run needs. With nothing to apply or record, no
// doubt about it may stop the start.
func inspect(o Options) (*adapter.Engine, error) {
	if o.Engine == builtin.Name { // it reads the variables itself
		return adapter.Unknown(o.Command), nil
	}
	engine, err := adapter.Inspect(o.Engine, o.Command)
	if err != nil && !hasWork(o.Env) && !errors.Is(err, adapter.ErrUnknownEngine) {
		o.Log.Debug().Err(err).Msg("supervising the command without understanding it")
		return adapter.Unknown(o.Command), nil
	}
	return engine, err
}

// plain starts the engine as it was given, on its default buckets.
func (r *Run) plain() launch {
	cmd := r.engine.Command
	if env := r.options.Env; r.engine.Name != "" && (env.Calibrate || env.BucketPath != "") {
		// vLLM warns of variables with its prefix that it does not know.
		cmd = cmd.WithoutEnv("VLLM_HPU_CALIBRATE_BUCKETS", "VLLM_HPU_BUCKET_CFG")
	}
	return launch{Recording: adapter.Recording{Command: cmd}}
}

// prepare does all that can fail before the engine spends minutes on loading a model.
func (r *Run) prepare(ctx context.Context) (launch, error) {
	l, env := r.plain(), r.options.Env
	if r.engine.Name == "" {
		return l, nil
	}
	file, err := r.config.Load()
	if err != nil {
		return launch{}, err
	}
	if file != nil {
		if l, err = r.apply(ctx, *file); err != nil {
			return launch{}, err
		}
	}
	if !env.Calibrate && env.RecordPath == "" {
		return l, nil
	}

	recording, err := r.engine.Record(l.Command)
	if err != nil {
		return l, r.cannotRecord(err)
	}
	l.Recording, l.records = recording, true
	if env.Calibrate && r.engine.Name == gaudi.Name {
		l.Command = adapter.SkipGaudiWarmup(l.Command)
	}
	r.saver, err = calibrate.NewSaver(env, configfiles.Origin{Engine: r.engine.Name, Model: r.engine.Model, Limits: r.engine.Limits}, r.options.Log)
	return l, err
}

// ErrCannotRecord is wrapped by the error of a run that was refused or stopped for that reason.
var ErrCannotRecord = errors.New("cannot record")

// cannotRecord ends a calibration, which has no other purpose, but lets a production server go on.
func (r *Run) cannotRecord(cause error) error {
	if r.options.Env.Calibrate || r.options.Strict {
		return fmt.Errorf("%w: %w", ErrCannotRecord, cause)
	}
	r.options.Log.Error().Err(cause).Msg("serving without recording")
	return nil
}

// apply gives the engine the file's buckets, made safe, or else falls back to its defaults.
func (r *Run) apply(ctx context.Context, file configfiles.File) (launch, error) {
	l, config, path := r.plain(), r.config, r.options.Env.BucketPath
	fallBack := func(cause error) (launch, error) { return r.plain(), config.FallBack(cause) }

	name := r.engine.Name
	if file.Engine != "" && file.Engine != name && (file.Engine != builtin.Name || name != gaudi.Name) { // those two have the same shapes
		return fallBack(fmt.Errorf("%s was made for %s, and this is %s", path, file.Engine, name))
	}
	var err error
	config.Rules, err = known.NewRules(name, r.engine.InForce(file.Limits, enginelog.Facts{}), config.Env.Defaults)
	if missing, ok := errors.AsType[*bucketing.MissingLimitsError](err); ok {
		return fallBack(fmt.Errorf("cannot make %s safe without %s: give the engine %s, or add limits to the file",
			path, strings.Join(missing.Names, ", "), strings.Join(r.engine.LimitFlags(missing.Names), ", ")))
	} else if err != nil {
		return fallBack(err)
	}
	if l.choice, err = config.Choose(&file); err != nil || !l.choice.FromFile {
		return r.plain(), err
	}

	set := adapter.Set{Rules: config.Rules, Buckets: l.choice.Buckets}
	if name == gaudi.Name {
		if set.File, err = r.writeScratch(set.Buckets); err != nil {
			return fallBack(err)
		}
	}
	if l.Command, l.choice.Buckets, err = r.engine.Apply(ctx, l.Command, set); err != nil {
		return fallBack(err)
	}
	l.file, l.rules = &file, config.Rules
	return l, nil
}

// writeScratch writes the file that vllm-gaudi will read, and returns its path.
func (r *Run) writeScratch(buckets bucketing.Set) (string, error) {
	if len(buckets.Phase(bucketing.Prefill)) == 0 || len(buckets.Phase(bucketing.Decode)) == 0 {
		return "", errors.New("vllm-gaudi crashes on a set that lacks a phase: unset BUCKETWARM_COVER")
	}
	dir, err := filepath.Abs(cmp.Or(r.options.Env.StateDir, os.TempDir()))
	if err == nil {
		err = os.MkdirAll(dir, 0o755)
	}
	if err == nil {
		r.scratch, err = os.MkdirTemp(dir, "bucketwarm-")
	}
	if err != nil {
		return "", fmt.Errorf("%w; set BUCKETWARM_STATE_DIR to a writable folder", err)
	}
	// The engine may run as another user, as under sudo or setpriv.
	path := filepath.Join(r.scratch, "buckets.txt")
	return path, errors.Join(os.Chmod(r.scratch, 0o755), configfiles.WriteFile(path, configfiles.File{Buckets: buckets}))
}
