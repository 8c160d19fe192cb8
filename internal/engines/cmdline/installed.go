package cmdline

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// LookPath finds a program on the command's own PATH, or returns "".
func (c Command) LookPath(program string) string {
	if strings.Contains(program, "/") {
		return program
	}
	for _, dir := range filepath.SplitList(c.Getenv("PATH")) {
		path := filepath.Join(dir, program)
		info, err := os.Stat(path)
		if err == nil && info.Mode().IsRegular() && info.Mode()&0o111 != 0 {
			return path
		}
	}
	return ""
}

// Installed lists the files that match pattern among the Python packages of the command's program.
// It finds none behind a script, which may choose any Python. To ask the engine instead would add
// its imports, ten seconds or more, to a start.
//
// program is the name of the engine's own executable, which is installed beside its Python.
func (c Command) Installed(program, pattern string) []string {
	for _, dir := range c.Inner().packageDirs(program) {
		found, err := filepath.Glob(filepath.Join(dir, pattern))
		if err == nil && len(found) > 0 {
			return found
		}
	}
	return nil
}

// packageDirs returns patterns for the folders that the command's Python imports from.
func (c Command) packageDirs(program string) []string {
	dirs := filepath.SplitList(c.Getenv("PYTHONPATH"))
	path := c.LookPath(c.Args[0])
	name := filepath.Base(path)
	if name != program && !strings.HasPrefix(name, "python") {
		return dirs
	}
	prefix := filepath.Dir(filepath.Dir(path))
	return append(dirs,
		filepath.Join(prefix, "lib/python3*/*-packages"),
		filepath.Join(prefix, "local/lib/python3*/*-packages"))
}

// InstalledPackages names the Python distributions, with their versions, that are installed beside the
// command's program. Behind a script it takes those of the python3 on the command's PATH.
func (c Command) InstalledPackages() []string {
	c = c.Inner()
	python := Command{Args: []string{"python3"}, Env: c.Env}
	var names []string
	for _, dir := range slices.Concat(c.packageDirs(filepath.Base(c.Args[0])), python.packageDirs("")) {
		found, _ := filepath.Glob(filepath.Join(dir, "*.dist-info")) // a folder with an odd name holds none
		for _, path := range found {
			names = append(names, filepath.Base(path))
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// Version is a release's major, minor and patch number.
type Version [3]int

func (v Version) String() string { return fmt.Sprintf("%d.%d.%d", v[0], v[1], v[2]) }

// InstalledVersion returns the version of a Python distribution, such as "0.27.1", or "" if it cannot
// be told. The engine's program, if it has one, has the same name.
func (c Command) InstalledVersion(name string) string {
	found := c.Installed(name, name+"-*.dist-info")
	if len(found) != 1 {
		return ""
	}
	return strings.TrimSuffix(strings.TrimPrefix(filepath.Base(found[0]), name+"-"), ".dist-info")
}

// InstalledBefore returns the version of the Python package that has the same name as its program,
// and whether that is known to be older than least.
func (c Command) InstalledBefore(name string, least Version) (Version, bool) {
	release, ok := ParseRelease(c.InstalledVersion(name))
	return release, ok && release.Before(least)
}

// ParseRelease reads the start of a package's version, and reports whether that is a release. A build
// from source may call itself 0.0.0 or 0.1.dev.
func ParseRelease(version string) (Version, bool) {
	var v Version
	_, err := fmt.Sscanf(version, "%d.%d.%d", &v[0], &v[1], &v[2])
	return v, err == nil && v != Version{} && !strings.Contains(version, "dev")
}

// Before reports whether v is older than other.
func (v Version) Before(other Version) bool { return slices.Compare(v[:], other[:]) < 0 }
