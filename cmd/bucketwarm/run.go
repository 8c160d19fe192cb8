package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/bucketwarm/bucketwarm/internal/admin"
	"github.com/bucketwarm/bucketwarm/internal/engines/cmdline"
	"github.com/bucketwarm/bucketwarm/internal/wrap"
	"github.com/bucketwarm/bucketwarm/internal/wrap/supervisor"
)

var (
	// After one of stopSignals the engine is draining, and has its grace period.
	stopSignals  = []os.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGQUIT}
	otherSignals = []os.Signal{syscall.SIGHUP, syscall.SIGUSR1, syscall.SIGUSR2}
)

func newRunCommand() *cobra.Command {
	var options wrap.Options
	var adminAddr string
	cmd := &cobra.Command{
		Use:   "run [flags] -- ENGINE...",
		Short: "Run an unmodified engine, record its traffic, and have it warm only the buckets for that",
		Long: `Run an unmodified engine, record its traffic, and have it warm only the buckets for that.

  --auto DIR                       always record, and plan each start from what DIR holds
  VLLM_HPU_CALIBRATE_BUCKETS=true  record the traffic, and save its buckets to VLLM_HPU_BUCKET_CFG
  VLLM_HPU_BUCKET_CFG=FILE         otherwise, warm the buckets in FILE
  BUCKETWARM_RECORD=FILE           record usage in production, fully warmed

With none of them, the engine gets its arguments and environment untouched. Its output is passed
on, signals reach it as they would without bucketwarm, and the exit code is the engine's.`,
		Example: `  bucketwarm run --auto /cache/buckets -- vllm serve MODEL
  VLLM_HPU_CALIBRATE_BUCKETS=true VLLM_HPU_BUCKET_CFG=buckets.yaml bucketwarm run -- vllm serve MODEL
  VLLM_HPU_BUCKET_CFG=buckets.yaml bucketwarm run --strict --admin-addr :9090 -- vllm serve MODEL`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return errors.New("no engine command: give it after --, as in: bucketwarm run -- vllm serve MODEL")
			}
			if options.Grace <= 0 {
				return errors.New("--grace must be more than 0")
			}
			var err error
			options.Env, err = readEnvWithAuto(cmd)
			if err != nil {
				return err
			}
			options.Command = cmdline.Command{Args: args, Env: os.Environ()}
			return runEngine(cmd, options, adminAddr)
		},
	}
	cmd.Flags().SetInterspersed(false) // what follows the program is the engine's, even without --
	addEngineFlag(cmd, &options.Engine)
	addAutoFlags(cmd, &options.Auto)
	flags := cmd.Flags()
	flags.StringVar(&adminAddr, "admin-addr", "", "serve /livez, /readyz, /metrics, /usage and /report on `HOST:PORT`")
	flags.BoolVar(&options.Strict, "strict", false,
		"exit 2 unless the engine confirms the file's buckets, and any recording works")
	flags.DurationVar(&options.Grace, "grace", supervisor.DefaultGrace, "time from SIGTERM until the engine is killed")
	return cmd
}

func runEngine(cmd *cobra.Command, options wrap.Options, adminAddr string) (err error) {
	options.Stdout, options.Stderr = cmd.OutOrStdout(), cmd.ErrOrStderr()
	options.ShowSteps, _ = cmd.Flags().GetBool("debug")
	options.Init = true
	options.Unwatched = adminAddr == ""
	if !term.IsTerminal(int(os.Stdin.Fd())) { // to read a terminal would stop a group that is not in the foreground
		options.Stdin = os.Stdin
	}
	var listener net.Listener
	if adminAddr != "" {
		listener, err = net.Listen("tcp", adminAddr)
		if err != nil {
			return fmt.Errorf("--admin-addr: %w", err)
		}
		defer listener.Close() //nolint:errcheck // the server may have closed it
	}

	signals := catchSignals()
	defer signal.Stop(signals)
	stopped, release := signal.NotifyContext(cmd.Context(), stopSignals...)
	defer release()
	if !isTerminal(options.Stderr) {
		cmd.Root().SetErr(supervisor.Impatient(stopped, options.Stderr, options.Grace))
	}
	options.Log = newLogger(cmd)

	run, err := wrap.Start(stopped, options)
	if failed, ok := errors.AsType[*supervisor.StartError](err); ok {
		return failWith(cmd, failed.Code, err)
	}
	if errors.Is(err, context.Canceled) && len(signals) > 0 {
		return exitCode(128 + (<-signals).(syscall.Signal))
	}
	if err != nil {
		return err
	}
	if listener != nil {
		defer serveAdmin(listener, run)()
		options.Log.Info().Str("addr", listener.Addr().String()).Msg("serving the admin routes")
	}
	forwardSignals(signals, run)
	return engineExit(cmd, run)
}

// catchSignals returns the signals that are the engine's.
func catchSignals() chan os.Signal {
	signals := make(chan os.Signal, 8)
	// To catch a signal that we were told to ignore, as by nohup, would undo that for the engine.
	others := slices.DeleteFunc(slices.Clone(otherSignals), signal.Ignored)
	signal.Notify(signals, slices.Concat(stopSignals, others)...)
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) // the engine outlives a reader of our output
	return signals
}

// forwardSignals returns when the run is done.
func forwardSignals(signals <-chan os.Signal, run *wrap.Run) {
	for {
		select {
		case sig := <-signals:
			if slices.Contains(stopSignals, sig) {
				run.Stop(sig.(syscall.Signal))
			} else {
				run.Signal(sig.(syscall.Signal))
			}
		case <-run.Done():
			return
		}
	}
}

// engineExit is the engine's exit code, unless that would hide a failure of ours.
func engineExit(cmd *cobra.Command, run *wrap.Run) error {
	switch exit, err := run.Wait(); {
	case exit.Code == 0 || run.Refused():
		return err
	case err != nil:
		return failWith(cmd, exit.Code, err)
	default:
		return exitCode(exit.Code)
	}
}

func failWith(cmd *cobra.Command, code int, err error) error {
	fmt.Fprintln(cmd.ErrOrStderr(), "bucketwarm:", err)
	return exitCode(code)
}

func serveAdmin(listener net.Listener, run *wrap.Run) (stop func()) {
	eager := prometheus.NewCounterFunc(prometheus.CounterOpts{
		Namespace: admin.Namespace,
		Name:      "eager_steps_total",
		Help:      "Decode steps that the engine ran without a graph.",
	}, func() float64 { return float64(run.EagerSteps()) })
	server := &http.Server{Handler: admin.Routes(run, eager), ReadHeaderTimeout: 10 * time.Second}
	go server.Serve(listener) //nolint:errcheck // it retries until it is closed
	return func() { _ = server.Close() }
}
