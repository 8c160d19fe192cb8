package adapter

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// lookPath finds a program on the command's own PATH, or returns "".
func lookPath(cmd Command, program string) string {
	if strings.Contains(program, "/") {
		return program
	}
	for _, dir := range filepath.SplitList(cmd.Getenv("PATH")) {
		if info, err := os.Stat(filepath.Join(dir, program)); err == nil && info.Mode().IsRegular() && info.Mode()&0o111 != 0 {
			return filepath.Join(dir, program)
		}
	}
	return ""
}

// installed lists the files that match pattern among the Python packages that belong to the
// command's program. To ask the engine instead would add its imports, ten seconds or more, to a start.
func installed(cmd Command, pattern string) []string {
	dirs := filepath.SplitList(cmd.Getenv("PYTHONPATH"))
	if program := lookPath(cmd, cmd.Args[0]); strings.HasPrefix(filepath.Base(program), "python") ||
		slices.Contains([]string{"vllm", "sglang"}, filepath.Base(program)) {
		prefix := filepath.Dir(filepath.Dir(program))
		dirs = append(dirs, filepath.Join(prefix, "lib/python3*/*-packages"), filepath.Join(prefix, "local/lib/python3*/*-packages"))
	}
	for _, dir := range dirs {
		if found, err := filepath.Glob(filepath.Join(dir, pattern)); err == nil && len(found) > 0 {
			return found
		}
	}
	return nil
}

// version is a release's major, minor and patch number.
type version [3]int

func (v version) String() string { return fmt.Sprintf("%d.%d.%d", v[0], v[1], v[2]) }

// installedBefore returns the version of a Python package if it is known to be older than least.
func installedBefore(cmd Command, name string, least version) (version, bool) {
	var v version
	found := installed(cmd, name+"-*.dist-info")
	if len(found) != 1 {
		return v, false
	}
	_, err := fmt.Sscanf(strings.TrimPrefix(filepath.Base(found[0]), name+"-"), "%d.%d.%d", &v[0], &v[1], &v[2])
	// A build from source may call itself 0.0.0 or 0.1.dev.
	return v, err == nil && v != version{} && !strings.Contains(filepath.Base(found[0]), "dev") && slices.Compare(v[:], least[:]) < 0
}
