package tune

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"time"

	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
)

// probeCache keeps the probes of one command in a file.
type probeCache struct {
	path  string
	saved []Probe
	// unused are the saved probes that have not answered yet. Each answers only once, since the
	// search asks for a value again only to see whether it fails again.
	unused []Probe
}

// openCache reads the probes that were saved under key, unless it is to start fresh.
func openCache(dir, key string, fresh bool) (*probeCache, error) {
	cache := &probeCache{path: filepath.Join(dir, "bucketwarm-tune-"+key+".json")}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	if err := atomicfile.CheckWritable(cache.path); err != nil {
		return nil, err
	}
	if !fresh {
		cache.saved = readProbes(cache.path)
		cache.unused = slices.Clone(cache.saved)
	}
	return cache, nil
}

// readProbes returns none if the file is missing or damaged, which only costs time.
func readProbes(path string) []Probe {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil
	}
	var probes []Probe
	if err := json.Unmarshal(text, &probes); err != nil {
		return nil
	}
	return probes
}

// take returns a saved probe of maxNumSeqs. One that hung counts only if it had as long as timeout.
func (c *probeCache) take(maxNumSeqs int, timeout time.Duration) (Probe, bool) {
	i := slices.IndexFunc(c.unused, func(p Probe) bool {
		hadItsTime := p.Seconds >= 0.99*timeout.Seconds()
		return p.MaxNumSeqs == maxNumSeqs && (p.Outcome != Hung || hadItsTime)
	})
	if i < 0 {
		return Probe{}, false
	}
	p := c.unused[i]
	p.Cached = true
	c.unused = slices.Delete(c.unused, i, i+1)
	return p, true
}

func (c *probeCache) add(p Probe) error {
	c.saved = append(c.saved, p)
	text, err := json.Marshal(c.saved)
	if err != nil {
		return err
	}
	return atomicfile.Write(c.path, text)
}

var (
	// perLogin matches the variables that differ between two shells and mean nothing to an engine.
	perLogin = regexp.MustCompile(`^(_|OLDPWD|SHLVL|STY|WINDOW\w*|DISPLAY|COLUMNS|LINES|TERM\w*|TMUX\w*|` +
		`SSH_\w+|XDG_SESSION_\w+|VSCODE_\w+|DBUS_\w+)=`)
	// settingsFile matches the arguments that may name a script or a file of flags.
	settingsFile = regexp.MustCompile(`[^=]+\.(py|sh|yaml|yml)$`)
)

// cacheKey stands for all that is known to bear on the KV size: the machine, the command, its
// environment, and when its program and settings were last changed. Any of those may hold a secret,
// so only this digest is written.
func (t *target) cacheKey() string {
	// What cannot be found out is left empty. The first probe reports a program that is missing.
	host, _ := os.Hostname()
	dir, _ := os.Getwd()
	program, _ := exec.LookPath(t.command.Args[0])
	env := slices.DeleteFunc(slices.Sorted(slices.Values(t.command.Env)), perLogin.MatchString)

	hash := sha256.New()
	fmt.Fprintf(hash, "%q %q %q %q %q", host, dir, t.definition.Name, t.command.Args, env)
	paths := []string{program}
	for _, arg := range t.command.Args {
		paths = append(paths, settingsFile.FindString(arg))
	}
	for _, path := range paths {
		if info, err := os.Stat(path); err == nil {
			fmt.Fprint(hash, info.Size(), info.ModTime().UnixNano())
		}
	}
	return fmt.Sprintf("%.16x", hash.Sum(nil))
}
