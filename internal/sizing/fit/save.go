package fit

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/bucketwarm/bucketwarm/configfiles"
)

// Save writes one model to the cost file output or, if output is a folder, each model to a file in
// it. It returns the path of each. Without force it replaces only cost files that were fitted, and
// writes nothing if it would have to replace another.
func Save(ctx context.Context, output string, results []Result, force bool) (paths []string, err error) {
	if isFolder(output) {
		paths, err = pathsIn(output, results)
		if err == nil {
			err = os.MkdirAll(output, 0o777)
		}
	} else {
		paths, err = onePath(output, results)
	}
	if err != nil {
		return nil, err
	}

	for _, path := range paths {
		file := configfiles.Output{Path: path, Force: force}
		if err := file.CheckCost(); err != nil {
			return nil, err
		}
	}
	for i, path := range paths {
		file := configfiles.Output{Path: path, Force: force}
		if err := file.WriteCost(ctx, &results[i].Model); err != nil {
			return nil, err
		}
	}
	return paths, nil
}

// isFolder reports whether path is a folder, or is written as one.
func isFolder(path string) bool {
	info, err := os.Stat(path)
	return strings.HasSuffix(path, "/") || (err == nil && info.IsDir())
}

func onePath(output string, results []Result) ([]string, error) {
	if !IsCostFile(output) {
		return nil, fmt.Errorf("%s: a cost file ends in .yaml, and a folder in /", output)
	}
	if len(results) == 1 {
		return []string{output}, nil
	}
	var groups []Group
	for _, result := range results {
		groups = append(groups, result.Group)
	}
	return nil, fmt.Errorf("a cost file holds one group: choose with --model, --device and --tp, "+
		"or write to a folder, as in -o costs/; the groups are: %s", listGroups(groups))
}

var notInFileName = regexp.MustCompile(`[^\pL\pN_.]+`)

// pathsIn names a file after each group, such as llama2-70b-on-a100-80gb-tp-4.yaml.
func pathsIn(folder string, results []Result) ([]string, error) {
	var paths []string
	for _, result := range results {
		name := notInFileName.ReplaceAllString(strings.ToLower(result.Group.String()), "-")
		path := filepath.Join(folder, strings.Trim(name, "-.")+".yaml")
		if slices.Contains(paths, path) {
			return nil, fmt.Errorf("two groups would share %s: write them one at a time, with --model and --device", path)
		}
		paths = append(paths, path)
	}
	return paths, nil
}
