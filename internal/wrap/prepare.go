package wrap

import (
	"context"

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
	// check is called once for each start, when the engine has logged its list or is ready. It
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

// applies and records say what the environment asks for.
func (r *Run) applies() bool { return r.options.Env.BucketPath != "" && !r.options.Env.Calibrate }
func (r *Run) records() bool { return r.options.Env.Calibrate || r.options.Env.RecordPath != "" }
func (r *Run) hasWork() bool { return r.applies() || r.records() }

// mayApply reports whether there is anything to choose buckets from.
func (r *Run) mayApply() bool { return r.file != nil }

// prepare understands the command, and picks its driver.
func (r *Run) prepare(ctx context.Context) (launch, error) {
	deployment, err := r.open()
	if err != nil {
		return launch{}, err
	}
	r.config = calibrate.Config{Env: r.options.Env, Model: r.settings.Model, Strict: r.options.Strict, Log: r.log}
	r.watched = !r.options.Unwatched

	switch deployment := deployment.(type) {
	case engines.ByProbe:
		r.driver = newProbeDriver(r, deployment)
	case flagDeployment:
		r.driver = newFlagDriver(r, deployment)
	default:
		r.driver = bystander{r.options.Command}
		return r.driver.prepare(ctx)
	}
	r.watched = r.watched || r.hasWork()
	if r.file, err = r.config.Load(); err != nil {
		return launch{}, err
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

// ownCommand is the user's command. It lacks our variables, since an engine may warn of those that
// have its prefix.
func (r *Run) ownCommand() cmdline.Command {
	if !r.hasWork() {
		return r.options.Command
	}
	return r.options.Command.WithoutEnv("VLLM_HPU_CALIBRATE_BUCKETS", "VLLM_HPU_BUCKET_CFG")
}

// bystander is the driver of a command that is only supervised.
type bystander struct{ command cmdline.Command }

func (b bystander) prepare(context.Context) (launch, error)    { return launch{command: b.command}, nil }
func (bystander) check(enginelog.Facts) (*launch, error)       { return nil, nil }
func (bystander) failed(enginelog.Facts, int) (*launch, error) { return nil, nil }
func (bystander) look(*enginelog.Log, enginelog.Facts)         {}
func (bystander) close() error                                 { return nil }
