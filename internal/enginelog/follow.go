package enginelog

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// rotateBytes is how large a profiler file of our own gets before it is removed.
const rotateBytes = 4 << 20

// Follower reads the profiler files that a running vllm-gaudi writes to a folder.
type Follower struct {
	dir    string
	own    bool
	limits bucketing.Limits
	before map[string]bool // other runs' files
	files  map[string]*followed
	buffer []byte
}

type followed struct {
	profile *Profile
	// file is open until its successor appears: the engine may still be writing to it when it is
	// removed, and opens the name afresh for each later write.
	file    *os.File
	read    int64
	removed bool
}

// NewFollower must be called before the engine starts. If own is set, the files exist only to be
// read here, and are removed as they grow.
func NewFollower(dir string, own bool, limits bucketing.Limits) *Follower {
	f := &Follower{dir: dir, own: own, limits: limits, before: map[string]bool{}, files: map[string]*followed{}, buffer: make([]byte, 256<<10)}
	for _, name := range f.names() {
		f.before[name] = true
	}
	return f
}

func (f *Follower) names() (names []string) {
	entries, _ := os.ReadDir(f.dir) // then there are no files, and the log stands in
	for _, entry := range entries {
		if name := entry.Name(); strings.HasPrefix(name, "server_events_") && strings.HasSuffix(name, ".json") {
			names = append(names, name)
		}
	}
	return names
}

// Limits are those that the files have given.
func (f *Follower) Limits() (limits bucketing.Limits) {
	for _, file := range f.files {
		limits = limits.Or(file.profile.Limits())
	}
	return limits
}

// Read returns the steps of traffic since the last call. ended means that the engine has exited.
func (f *Follower) Read(facts Facts, ended bool) (bucketing.Usage, error) {
	// Engines may share the folder, so a file is ours if the log names it. Only if it names none,
	// as above level INFO, is every new file taken.
	for name := range facts.Profilers {
		f.adopt(name)
	}
	if len(facts.Profilers) == 0 && (facts.Ready || ended) {
		for _, name := range f.names() {
			if !f.before[name] {
				f.adopt(name)
			}
		}
	}

	usage := bucketing.Usage{}
	var errs []error
	for name, file := range f.files {
		errs = append(errs, f.catchUp(filepath.Join(f.dir, name), file))
		// The file lags behind the log, so it may yet have to show the end of a warmup that ran.
		// It can also be ahead, and its steps must wait for the limits that the log gives.
		if file.profile.Warmed && (facts.Ready || facts.WarmupRan || ended) || !facts.WarmupRan && (facts.Ready || ended && facts.WarmupSkipped) {
			steps := file.profile.TakeUsage()
			if leads, named := facts.Profilers[name]; leads || !named && !f.repeats(name) {
				usage.Add(steps)
			}
		}
	}
	return usage, errors.Join(errs...)
}

func (f *Follower) adopt(name string) {
	if f.files[name] == nil {
		if file, err := os.Open(filepath.Join(f.dir, name)); err == nil {
			f.files[name] = &followed{profile: NewProfile(f.limits), file: file}
		}
	}
}

// repeats reports whether a file with an earlier name has the same steps.
func (f *Follower) repeats(name string) bool {
	for other, file := range f.files {
		if other < name && f.files[name].profile.Repeats(file.profile) {
			return true
		}
	}
	return false
}

func (f *Follower) catchUp(path string, file *followed) error {
	if file.removed {
		// Once the successor exists, the last write to the removed file is over.
		next, err := os.Open(path)
		if err == nil {
			err = errors.Join(f.drain(file), file.file.Close())
			file.file, file.read, file.removed = next, 0, false
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return errors.Join(f.drain(file), f.rotate(path, file))
}

func (f *Follower) drain(file *followed) error {
	n, err := io.CopyBuffer(file.profile, struct{ io.Reader }{file.file}, f.buffer) // hide WriteTo, which would allocate a buffer
	file.read += n
	return err
}

func (f *Follower) rotate(path string, file *followed) error {
	if !f.own || file.removed || file.read < rotateBytes {
		return nil
	}
	file.removed = true
	return os.Remove(path)
}

// Close removes the files that are our own.
func (f *Follower) Close() error {
	var errs []error
	for name, file := range f.files {
		errs = append(errs, file.file.Close())
		if f.own {
			if err := os.Remove(filepath.Join(f.dir, name)); !errors.Is(err, fs.ErrNotExist) {
				errs = append(errs, err)
			}
		}
	}
	return errors.Join(errs...)
}
