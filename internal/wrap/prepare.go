package wrap

import (
	"context"
	"fmt"

	"github.com/bucketwarm/bucketwarm/calibrate"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
	"github.com/bucketwarm/bucketwarm/internal/engines/vllmserve"
)

// A driver gets a list into one kind of engine, and its steps out. Only one goroutine calls it.
type driver interface {
	// prepare returns the first start, having done all that can fail before a model is loaded.
	prepare(ctx context.Context) (launch, error)
	// check is called once for each start, when the engine is ready. It
	// returns another start to make in its place, if any. An error ends the run.
	check(facts enginelog.Facts) (*launch, error)
	// failed is called in place of check if the engine exits by itself before that.
	failed(facts enginelog.Facts, exitCode int) (*launch, error)
	// look takes in what the log has shown since the last call.
	look(log *enginelog.Log, facts enginelog.Facts)
	close() error
}

// launch is one way to start the engine.
type launch struct {
	command cmdline.Command
	log     enginelog.Options
}

// records reports whether the environment asks for the traffic to be recorded.
func (r *Run) records() bool {
	env := r.options.Env
	return env.Calibrate || env.RecordPath != "" || env.AutoDir != ""
}

// hasWork reports whether it asks for anything at all.
func (r *Run) hasWork() bool { return r.records() || r.options.Env.BucketPath != "" }

// mayApply reports whether there is a file or a history to choose buckets from.
func (r *Run) mayApply() bool {
	return r.file != nil || r.options.Env.AutoDir != "" && !r.options.Env.Calibrate
}

// fallBack says why the engine keeps its own list. A strict run returns that as an error if it was
// given a file. To a history, the own list is always a right answer.
func (r *Run) fallBack(cause error) error {
	if r.file != nil {
		return r.config.FallBack(cause)
	}
	r.log.Warn().Err(cause).Msg("starting on the default buckets")
	return nil
}

// prepare understands the command, and picks its driver.
func (r *Run) prepare(ctx context.Context) (launch, error) {
	deployment, err := r.open()
	if err != nil {
		return launch{}, err
	}
	r.config = calibrate.Config{Env: r.options.Env, Auto: r.options.Auto, Strict: r.options.Strict, Log: r.log}
	r.watched = !r.options.Unwatched

	switch deployment := deployment.(type) {
	case engines.ByProbe:
		r.driver = newProbeDriver(r, deployment)
	case flagDeployment:
		r.driver = newFlagDriver(r, deployment)
	default:
		if dir := r.options.Env.AutoDir; dir != "" && dir != r.options.Command.Getenv("BUCKETWARM_AUTO") {
			return launch{}, fmt.Errorf("%s plans for itself: give --auto to it, after --", r.engine.Name)
		}
		r.driver = bystander{r.options.Command}
		return r.driver.prepare(ctx)
	}
	r.watched = r.watched || r.hasWork()
	r.command = r.options.Command
	if r.hasWork() {
		// An engine may warn of variables with its prefix that it does not know.
		r.command = r.withCompileCache(r.command.WithoutEnv("VLLM_HPU_CALIBRATE_BUCKETS", "VLLM_HPU_BUCKET_CFG"))
	}
	r.file, err = r.config.Load()
	if err != nil {
		return launch{}, err
	}
	if mismatch := r.checkFileEngine(); mismatch != nil {
		if err := r.fallBack(mismatch); err != nil {
			return launch{}, err
		}
		r.file = nil
	}
	return r.driver.prepare(ctx)
}

// open reads the command as far as this run needs. With nothing to apply or record, no doubt about
// it may stop the start, and the deployment is then nil.
func (r *Run) open() (engines.Deployment, error) {
	name, cmd := r.options.Engine, r.options.Command
	if len(cmd.Args) == 0 {
		return nil, engines.ErrNoCommand
	}
	if _, err := known.Find(name); name != "" && err != nil {
		return nil, err
	}
	engine, deployment, err := known.Open(name, cmd)
	if err == nil {
		r.engine, r.settings = engine, deployment.Settings()
		return deployment, nil
	}
	if r.hasWork() {
		return nil, err
	}
	r.log.Debug().Err(err).Msg("supervising the command without understanding it")
	flags, _ := cmdline.Parse(cmd.Inner().Args, nil) // its --config need not be YAML
	r.settings.URL = flags.ServerURL("")
	// Many servers log their start as this one does.
	r.engine.LogFormat = func() enginelog.Format { return enginelog.Format{Rules: vllmserve.LogRules} }
	return nil, nil
}

// bystander is the driver of a command that is only supervised.
type bystander struct{ command cmdline.Command }

func (b bystander) prepare(context.Context) (launch, error)    { return launch{command: b.command}, nil }
func (bystander) check(enginelog.Facts) (*launch, error)       { return nil, nil }
func (bystander) failed(enginelog.Facts, int) (*launch, error) { return nil, nil }
func (bystander) look(*enginelog.Log, enginelog.Facts)         {}
func (bystander) close() error                                 { return nil }
