package review

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"unicode/utf8"

	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// Inputs are a bucket file and its traffic. Either may be zero.
type Inputs struct {
	File      configfiles.File
	Recording configfiles.Recording
	// FilePath and UsagePath say where they were read from. They are empty for what was not read.
	FilePath, UsagePath string

	// oddEncoding marks a file in an engine's own format that has a byte order mark, or is not UTF-8.
	// We read such a file, but the engine does not.
	oddEncoding bool
}

// Read reads the bucket file at filePath and the usage table at usagePath. Either path may be
// empty. With only a bucket file, the usage is the table beside it, if there is one.
func Read(filePath, usagePath string) (Inputs, error) {
	inputs := Inputs{UsagePath: usagePath}
	var err error
	if filePath != "" {
		inputs.UsagePath = cmp.Or(usagePath, UsageBeside(filePath))
		inputs, err = inputs.withFile(filePath)
	}
	if err == nil && inputs.UsagePath != "" {
		inputs.Recording, err = configfiles.ReadUsage(inputs.UsagePath)
	}
	return inputs, err
}

// ReadTraffic reads what a plan can be made from: a usage table, or a bucket file that has one
// beside it. For any other file, such as a trace, it returns zero Inputs.
func ReadTraffic(path string) (Inputs, error) {
	kind, err := configfiles.KindOf(path)
	switch {
	case err != nil || kind == configfiles.OtherKind:
		return Inputs{}, err
	case kind == configfiles.UsageKind:
		return Read("", path)
	case UsageBeside(path) == "":
		return Inputs{}, fmt.Errorf("%s has no %s beside it: calibrate first, or plan from a usage table or a trace",
			path, configfiles.UsagePath(path))
	}
	return Read(path, "")
}

// DecodeTraffic is [ReadTraffic] for the content of a pipe, which errors call name.
func DecodeTraffic(name string, content []byte) (Inputs, error) {
	// As in [configfiles.KindOf], a table with a phase is usage even if it is faulty.
	phased := table.Options{AllowUnknown: true, Headers: []table.Header{{Required: []string{"phase"}}}}
	_, err := table.NewReader(bytes.NewReader(content), name, phased)
	if isUsage := err == nil; !isUsage {
		return Inputs{}, nil
	}
	recording, err := configfiles.DecodeUsage(name, bytes.NewReader(content), "")
	return Inputs{Recording: recording, UsagePath: name}, err
}

// UsageBeside returns the path of the usage table beside the last of some bucket files that has
// one, or "" if none has.
func UsageBeside(filePaths ...string) string {
	found := ""
	for _, filePath := range filePaths {
		path := configfiles.UsagePath(filePath)
		if _, err := os.Stat(path); !errors.Is(err, os.ErrNotExist) {
			found = path
		}
	}
	return found
}

// withFile returns in with the bucket file at path.
func (in Inputs) withFile(path string) (Inputs, error) {
	file, err := configfiles.ReadFile(path)
	if err != nil {
		return Inputs{}, err
	}
	in.File = file
	in.FilePath = path
	if known.ByFileName(path) != "" {
		text, err := os.ReadFile(path)
		if err != nil {
			return Inputs{}, err
		}
		in.oddEncoding = !utf8.Valid(text) || bytes.HasPrefix(text, []byte("\ufeff"))
	}
	return in, nil
}

func (in Inputs) fileName() string  { return cmp.Or(in.FilePath, "the bucket file") }
func (in Inputs) usageName() string { return cmp.Or(in.UsagePath, "the usage") }
