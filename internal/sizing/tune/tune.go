package tune

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"time"

	"github.com/rs/zerolog"

	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
)

// firstTimeout is the default time for the first probe, which may have to download a model.
const firstTimeout = 30 * time.Minute

// Options steer [Run].
type Options struct {
	Goal
	// Timeout is the time for each probe. Zero means firstTimeout for the first, and then five
	// times the slowest start so far, or a minute if that is more.
	Timeout time.Duration
	// CacheDir keeps the probes, so that the same command resumes.
	CacheDir string
	// Fresh forgets earlier probes.
	Fresh bool
	Log   zerolog.Logger
}

// Run is [Search] on real starts of an engine.
func Run(ctx context.Context, engine *Engine, options Options) (Result, error) {
	s := session{Options: options, engine: engine, path: filepath.Join(options.CacheDir, "bucketwarm-tune-"+engine.key()+".json")}
	if err := os.MkdirAll(options.CacheDir, 0o700); err != nil {
		return Result{}, err
	}
	if err := atomicfile.CheckWritable(s.path); err != nil {
		return Result{}, err
	}
	// A cache that is missing or damaged only costs probes.
	if text, err := os.ReadFile(s.path); err == nil && !options.Fresh && json.Unmarshal(text, &s.saved) != nil {
		s.saved = nil
	}
	s.unused = slices.Clone(s.saved)
	return Search(ctx, s.probe, options.Goal)
}

type session struct {
	Options
	engine *Engine
	path   string
	// saved is the cache. Each of its probes answers once, since a value is only asked for again
	// to see whether it fails again.
	saved, unused []Probe
	slowest       time.Duration
}

func (s *session) probe(ctx context.Context, maxNumSeqs int) (p Probe, err error) {
	timeout := cmp.Or(s.Timeout, firstTimeout)
	if s.Timeout == 0 && s.slowest > 0 {
		timeout = max(time.Minute, 5*s.slowest).Round(time.Second)
	}
	if i := slices.IndexFunc(s.unused, func(p Probe) bool {
		return p.MaxNumSeqs == maxNumSeqs && (p.Outcome != Hung || p.Seconds >= 0.99*timeout.Seconds())
	}); i >= 0 {
		p = s.unused[i]
		s.unused = slices.Delete(s.unused, i, i+1)
		p.Cached = true
	} else {
		s.Log.Info().Int("max_num_seqs", maxNumSeqs).Msg("starting the engine")
		if p, err = s.engine.probe(ctx, maxNumSeqs, timeout); err != nil {
			return Probe{}, err
		}
		if maxNumSeqs == 1 && p.Outcome != Started {
			return p, nil // the user will mend something, and try again
		}
		if err := s.save(p); err != nil {
			return Probe{}, err
		}
	}
	if p.Outcome == Started {
		s.slowest = max(s.slowest, time.Duration(p.Seconds*float64(time.Second)))
	}
	s.Log.Info().Int("max_num_seqs", maxNumSeqs).Int("kv_blocks", p.KVBlocks).Bool("cached", p.Cached).Msg("the engine " + p.Outcome.past())
	if p.Detail != "" {
		s.Log.Debug().Msg(p.Detail)
	}
	return p, nil
}

func (o Outcome) past() string {
	if o == OutOfMemory {
		return "ran out of memory"
	}
	return string(o)
}

func (s *session) save(p Probe) error {
	s.saved = append(s.saved, p)
	text, err := json.Marshal(s.saved)
	if err != nil {
		return err
	}
	return atomicfile.Write(s.path, text)
}

var (
	// perLogin matches the variables that differ between two shells and mean nothing to an engine.
	perLogin = regexp.MustCompile(`^(_|OLDPWD|SHLVL|STY|WINDOW\w*|DISPLAY|COLUMNS|LINES|TERM\w*|TMUX\w*|SSH_\w+|XDG_SESSION_\w+|VSCODE_\w+|DBUS_\w+)=`)
	// settingsFile matches the arguments that may name a script or a file of flags.
	settingsFile = regexp.MustCompile(`[^=]+\.(py|sh|yaml|yml)$`)
)

// key stands for all that is known to bear on the KV size: the machine, the command, its
// environment, and when its program and settings were last changed. Any of those may hold a secret,
// so only this digest is written.
func (e *Engine) key() string {
	host, _ := os.Hostname()
	dir, _ := os.Getwd()
	hash := sha256.New()
	fmt.Fprintf(hash, "%q %q %q %q %q", host, dir, e.Name, e.command.Args,
		slices.DeleteFunc(slices.Sorted(slices.Values(e.command.Env)), perLogin.MatchString))
	program, _ := exec.LookPath(e.command.Args[0]) // the first probe reports one that is missing
	paths := []string{program}
	for _, arg := range e.command.Args {
		paths = append(paths, settingsFile.FindString(arg))
	}
	for _, path := range paths {
		if info, err := os.Stat(path); err == nil {
			fmt.Fprint(hash, info.Size(), info.ModTime().UnixNano())
		}
	}
	return fmt.Sprintf("%.16x", hash.Sum(nil))
}
