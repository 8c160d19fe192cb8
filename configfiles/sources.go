package configfiles

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
)

// CommonKind tells what some files and /usage URLs hold: buckets if any has them, and otherwise usage.
// It refuses a mix of the two.
func CommonKind(sources []string) (Kind, error) {
	examples := map[Kind]string{}
	for _, source := range slices.Backward(sources) {
		if address := usageURL(source); address != nil {
			examples[UsageKind] = address.Redacted()
			continue
		}
		kind, err := KindOf(source)
		if err != nil {
			return OtherKind, err
		}
		examples[kind] = source
	}
	buckets, usage := examples[BucketKind], examples[UsageKind]
	switch {
	case buckets != "" && usage != "":
		return OtherKind, fmt.Errorf("%s has buckets and %s has usage: merge one kind at a time", buckets, usage)
	case buckets != "":
		return BucketKind, nil
	}
	return UsageKind, nil
}

// Convert writes the bucket file at source, which may be the output itself, and returns what it wrote.
// Whatever origin states replaces what the file does.
func (o Output) Convert(ctx context.Context, source string, origin Origin) (File, error) {
	return o.rewrite(ctx, source, func(file File) (_ File, err error) {
		origin = origin.Or(file.Origin)
		file.Buckets, err = Env{}.Buckets(file, origin.Limits)
		file.ForSafety = file.movedTo(origin.Limits, file.ForSafety)
		file.Origin = origin
		return file, err
	})
}

// rewrite writes what change makes of the bucket file at source, under the lock if that is the output.
func (o Output) rewrite(ctx context.Context, source string, change func(File) (File, error)) (file File, err error) {
	if atomicfile.SamePath(source, o.Path) {
		err = o.updateFile(ctx, func(old File) (File, error) {
			file, err = change(old)
			return file, err
		})
		return file, err
	}
	file, err = ReadFile(source)
	if err != nil {
		return File{}, err
	}
	file, err = change(file)
	if err != nil {
		return File{}, err
	}
	return file, o.WriteFile(ctx, file)
}

// UniteFiles writes what [Unite] makes of some bucket files. The output may be one of them, even while
// an engine calibrates into it.
func (o Output) UniteFiles(ctx context.Context, paths []string) (File, error) {
	if len(paths) == 0 {
		return File{}, errors.New("there is no bucket file to unite")
	}
	// One input is read by rewrite, and so under the lock if it is the output.
	last := max(0, slices.IndexFunc(paths, o.isAt))
	inputs := make([]Input[File], len(paths))
	for i, path := range paths {
		inputs[i].Name = path
		if i == last {
			continue
		}
		file, err := ReadFile(path)
		if err != nil {
			return File{}, err
		}
		inputs[i].Value = file
	}
	return o.rewrite(ctx, paths[last], func(file File) (File, error) {
		inputs[last].Value = file
		return Unite(inputs...)
	})
}

func (o Output) isAt(source string) bool { return atomicfile.SamePath(source, o.Path) }

// MergeUsage writes what [Merge] makes of some usage tables and /usage URLs, and returns that too. With
// no Path it writes nothing. The output may be one of the sources, even while engines record to it.
//
// It holds the sum and a few sources in memory at a time.
func (o Output) MergeUsage(ctx context.Context, client *http.Client, sources []string) (
	sum Recording, repeated []string, err error,
) {
	if err := checkUsagePath(o.Path); err != nil {
		return Recording{}, nil, err
	}
	var m merger
	var kept stash
	defer kept.close()
	others := slices.DeleteFunc(slices.Clone(sources), o.isAt)
	err = readSources(ctx, client, others, func(input Input[Recording]) error {
		reload, err := kept.put(input.Value)
		if err != nil {
			return err
		}
		return m.add(input, reload)
	})
	if err != nil {
		return Recording{}, nil, err
	}
	if len(others) < len(sources) {
		return o.mergeInto(ctx, &m)
	}
	sum, repeated, err = m.finish()
	if err != nil || o.Path == "" {
		return sum, repeated, err
	}
	return sum, repeated, o.WriteUsage(ctx, sum)
}

// mergeInto adds the output to m as the last input, and replaces it, all under the lock.
func (o Output) mergeInto(ctx context.Context, m *merger) (sum Recording, repeated []string, err error) {
	target, err := Output{Path: o.Path, Force: true}.usageTarget(Recording{})
	if err != nil {
		return Recording{}, nil, err
	}
	err = target.Replace(ctx, func() error {
		old, err := ReadUsage(o.Path)
		if err != nil {
			return err
		}
		if err := m.add(Input[Recording]{o.Path, old}, func() (Recording, error) { return old, nil }); err != nil {
			return err
		}
		sum, repeated, err = m.finish()
		if err != nil {
			return err
		}
		return o.replaceUsage(sum, old)
	})
	return sum, repeated, err
}

// readSources reads a few sources at a time, and visits them in order.
func readSources(ctx context.Context, client *http.Client, sources []string, visit func(Input[Recording]) error) error {
	const atOnce = 8

	for some := range slices.Chunk(sources, atOnce) {
		inputs := make([]Input[Recording], len(some))
		group, groupCtx := errgroup.WithContext(ctx)
		for i, source := range some {
			group.Go(func() (err error) {
				inputs[i], err = readSource(groupCtx, client, source)
				return err
			})
		}
		if err := errors.Join(group.Wait(), ctx.Err()); err != nil {
			return err
		}
		for _, input := range inputs {
			if err := visit(input); err != nil {
				return err
			}
		}
	}
	return nil
}

func readSource(ctx context.Context, client *http.Client, source string) (Input[Recording], error) {
	if address := usageURL(source); address != nil {
		recording, err := fetchUsage(ctx, client, address)
		return Input[Recording]{address.Redacted(), recording}, err
	}
	recording, err := ReadUsage(source)
	return Input[Recording]{source, recording}, err
}
