package configfiles

import (
	"errors"
	"fmt"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/files/atomicfile"
	"github.com/bucketwarm/bucketwarm/internal/files/yamlfile"
)

// contents returns the writes that put f at path in place of old, which may be zero. If amend is set,
// a file that a person wrote keeps its comments, and stays theirs. It refuses what [ReadFile] would.
func (f File) contents(path string, old storedFile, amend bool) ([]atomicfile.Content, error) {
	format, err := formatOf(path)
	if err != nil {
		return nil, err
	}
	f.Buckets = bucketing.NewSet(f.Buckets...)
	if err := f.validate(); err != nil {
		return nil, fmt.Errorf("write %s: %w", path, err)
	}
	encoder := fileEncoder{path: path, old: old, byHand: amend && old.byHand()}
	var contents []atomicfile.Content
	if format == nil {
		contents, err = encoder.asYAML(f)
	} else {
		contents, err = encoder.asList(format, f)
	}
	if err != nil {
		return nil, fmt.Errorf("write %s: %w", path, err)
	}
	return contents, nil
}

// fileEncoder makes the text that replaces one bucket file.
type fileEncoder struct {
	path   string
	old    storedFile
	byHand bool
}

func (e fileEncoder) asYAML(file File) ([]atomicfile.Content, error) {
	document := documentOf(file)
	if !file.FromRanges {
		document.Buckets.set = file.Buckets
	}
	text, err := e.encode(document)
	return []atomicfile.Content{{Path: e.path, Data: text}}, err
}

// asList writes the origin twice. The first describes the old buckets as well as the new, so the pair
// is right at every moment. The second leaves no trace of the old ones.
func (e fileEncoder) asList(format *listFormat, file File) ([]atomicfile.Content, error) {
	list, err := format.encode(file.Buckets)
	if e.byHand {
		list, err = format.amend(e.old.list, file.Buckets)
	}
	if err != nil {
		return nil, err
	}
	if len(list) > maxBucketBytes {
		return nil, fmt.Errorf("%d buckets pass the limit of %d MiB", len(file.Buckets), maxBucketBytes>>20)
	}

	final := documentOf(file)
	final.Table = setChecksum(file.Buckets).text()
	interim := final
	if e.old.listed != nil && !slices.Equal(e.old.listed, file.Buckets) && e.old.Agree("", file.Origin, "") == nil {
		interim.PreviousTable = setChecksum(e.old.listed).text()
		interim.ForSafety.set = file.ForSafety.Union(e.old.ForSafety.Without(file.Buckets))
	}
	interimText, interimErr := e.encode(interim)
	finalText, finalErr := e.encode(final)
	return []atomicfile.Content{
		{Path: originPath(e.path), Data: interimText},
		{Path: e.path, Data: list},
		{Path: originPath(e.path), Data: finalText},
	}, errors.Join(interimErr, finalErr)
}

func (e fileEncoder) encode(document bucketDocument) ([]byte, error) {
	text, err := yamlfile.Encode(document)
	if err != nil {
		return nil, err
	}
	if e.byHand {
		text = yamlfile.KeepComments(e.old.yaml, text)
	} else {
		text = yamlfile.Seal(text)
	}
	if len(text) > yamlfile.MaxBytes {
		return nil, fmt.Errorf("it would pass YAML's limit of %d MiB; .csv and .txt hold the most buckets",
			yamlfile.MaxBytes>>20)
	}
	return text, nil
}

func (f File) validate() error {
	switch {
	case f.FromRanges && f.Ranges == nil:
		return errors.New("the file is to be made from ranges and has none")
	case len(f.Buckets) == 0:
		return fmt.Errorf("the set %w", errNoBuckets)
	}
	if f.Ranges != nil {
		for _, r := range namedRanges(*f.Ranges) {
			if err := r.value.Validate(); err != nil {
				return fmt.Errorf("%s: %w", r.name, err)
			}
		}
	}
	for _, entry := range f.Variables {
		if err := validateListVariable(entry); err != nil {
			return fmt.Errorf("variables: %w", err)
		}
	}
	if f.Criteria.Cost != nil {
		if _, err := encodeCost(f.Criteria.Cost); err != nil {
			return fmt.Errorf("cost: %w", err)
		}
	}
	if f.Criteria.MaxSlowdown != 0 {
		if err := slowdownBound(f.Criteria.MaxSlowdown).validate(); err != nil {
			return fmt.Errorf("max_slowdown: %w", err)
		}
	}
	return errors.Join(validateSet(f.Buckets), validateSet(f.ForSafety), f.Origin.validate())
}

func (o Origin) validate() error { return errors.Join(o.Limits.Validate(), validateSet(o.OwnList)) }

func validateSet(buckets bucketing.Set) error {
	if len(buckets) > bucketing.MaxBuckets {
		return errTooManyBuckets
	}
	for _, bucket := range buckets {
		if err := bucket.Validate(); err != nil {
			return fmt.Errorf("bucket %v: %w", bucket, err)
		}
	}
	return nil
}
