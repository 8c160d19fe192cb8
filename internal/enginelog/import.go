package enginelog

import (
	"bytes"
	"cmp"
	"fmt"
	"hash/crc32"
	"io"
	"slices"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	sglangrules "github.com/bucketwarm/bucketwarm/bucketing/sglang"
	vllmrules "github.com/bucketwarm/bucketwarm/bucketing/vllm"
	"github.com/bucketwarm/bucketwarm/internal/files/lines"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// Input is a saved log or profiler file.
type Input struct {
	Name string
	io.Reader
}

// Channel is where steps were read from.
type Channel string

// The channels. vllm-gaudi has the first three, best first.
const (
	Profiler     Channel = "profiler"
	ForwardLines Channel = "fwd lines"
	MissLines    Channel = "not-warmed lines"
	StepLines    Channel = "step lines"
)

// Imported is what some saved files say.
type Imported struct {
	// Usage is empty if they hold no steps.
	Usage   bucketing.Usage
	Channel Channel
	// Runs has the checksum of each file that gave steps, and how many.
	Runs  map[string]int64
	Model string
	// Limits are those that were given, and then those in the files.
	Limits   bucketing.Limits
	Facts    Facts // of the last log
	Warmups  []Warmup
	Warnings []string
}

// Import reads the named engine's files in constant memory. Steps come only from the best channel
// among them, since the others repeat it. decodeLogInterval is as in [Options].
func Import(engine string, limits bucketing.Limits, decodeLogInterval int, inputs ...Input) (Imported, error) {
	if !slices.Contains([]string{gaudi.Name, vllmrules.Name, sglangrules.Name}, engine) {
		return Imported{}, fmt.Errorf("cannot import from engine %q: want %s, %s or %s", engine, gaudi.Name, vllmrules.Name, sglangrules.Name)
	}
	im := importer{engine: engine, given: limits, interval: decodeLogInterval, found: map[Channel]*Imported{}}
	im.Limits = limits
	var profiles []Input
	for _, input := range inputs {
		text, err := table.Text(input, 0)
		if err != nil {
			return Imported{}, fmt.Errorf("%s: %w", input.Name, err)
		}
		input.Reader = text
		if head, _ := text.Peek(4 << 10); bytes.Contains(head, []byte(`"ph":`)) { // the next read reports an error
			profiles = append(profiles, input)
		} else if err := im.readLog(input); err != nil {
			return Imported{}, fmt.Errorf("%s: %w", input.Name, err)
		}
	}
	// These come last, because a log may say how to read them.
	for _, input := range profiles {
		if err := im.readProfile(input); err != nil {
			return Imported{}, fmt.Errorf("%s: %w", input.Name, err)
		}
	}
	im.Usage = bucketing.Usage{}
	for _, channel := range []Channel{Profiler, ForwardLines, MissLines, StepLines} {
		if found := im.found[channel]; found != nil {
			im.Usage, im.Runs, im.Channel = found.Usage, found.Runs, channel
			break
		}
	}
	if caveat := caveats[im.Channel]; caveat != "" {
		im.warn("%s", caveat)
	}
	return im.Imported, nil
}

var caveats = map[Channel]string{
	ForwardLines: "[fwd] lines have padded shapes, so a plan can drop buckets but not tighten them: profiler files have the real shapes",
	MissLines:    "\"was not warmed-up\" lines have padded shapes, only those that were cold, and no counts: each is taken as one step",
}

type importer struct {
	Imported
	engine   string
	given    bucketing.Limits
	interval int
	found    map[Channel]*Imported
	profiles []*Profile
}

func (im *importer) warn(format string, args ...any) {
	im.Warnings = append(im.Warnings, fmt.Sprintf(format, args...))
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// consume writes input to w, and returns its checksum.
func consume(w io.Writer, input Input) (string, error) {
	sum := crc32.New(castagnoli)
	size, err := io.CopyBuffer(io.MultiWriter(w, sum), input, make([]byte, 128<<10))
	return fmt.Sprintf("import-%08x-%x", sum.Sum32(), size), err
}

func (im *importer) add(channel Channel, name, run string, usage bucketing.Usage) {
	if len(usage) == 0 {
		return
	}
	found := cmp.Or(im.found[channel], &Imported{Usage: bucketing.Usage{}, Runs: map[string]int64{}})
	if im.found[channel] = found; found.Runs[run] > 0 {
		im.warn("%s is a copy of an earlier file, and is counted once", name)
		return
	}
	found.Runs[run] = usage.Steps()
	found.Usage.Add(usage)
}

func (im *importer) readLog(input Input) error {
	log := New(im.engine, Options{SpeculativeTokens: im.given.SpeculativeTokens, DecodeLogInterval: im.interval})
	filter := lines.NewFilter(io.Discard, log.Line)
	run, err := consume(filter, input)
	if err = cmp.Or(err, filter.Close()); err != nil {
		return err
	}
	im.Facts = log.Facts()
	if err := im.agree(im.Facts.Model, im.Facts.Limits); err != nil {
		return err
	}
	for _, note := range im.Facts.Notes {
		im.warn("%s: %s", input.Name, note)
	}
	if log.decodeLines > 0 && im.interval == 0 && log.decodeInterval == 0 {
		im.warn("%s does not show SGLang's --decode-log-interval, so each decode line counts as its default of %d steps: give --decode-log-interval if it was another",
			input.Name, DefaultDecodeLogInterval)
	}
	im.Warmups = append(im.Warmups, log.Warmups()...)
	if im.engine == gaudi.Name {
		im.add(ForwardLines, input.Name, run, log.TakeUsage())
		im.add(MissLines, input.Name, run, log.TakeMisses())
	} else {
		im.add(StepLines, input.Name, run, log.TakeUsage())
	}
	return nil
}

func (im *importer) readProfile(input Input) error {
	if im.engine != gaudi.Name {
		return fmt.Errorf("this is a profiler file, which only %s writes, not a log of %s", gaudi.Name, im.engine)
	}
	profile := NewProfile(im.Limits)
	run, err := consume(profile, input)
	if err = cmp.Or(err, im.agree("", profile.Limits())); err != nil {
		return err
	}
	if slices.ContainsFunc(im.profiles, profile.Repeats) {
		im.warn("%s has the same steps as an earlier file, as the ranks of one group do, and is left out", input.Name)
		return nil
	}
	im.profiles = append(im.profiles, profile)
	im.add(Profiler, input.Name, run, profile.TakeUsage())
	return nil
}

// agree takes a file's model and limits, and refuses those that contradict an earlier file's.
func (im *importer) agree(model string, limits bucketing.Limits) error {
	if im.Model = cmp.Or(im.Model, model); model != "" && model != im.Model {
		return fmt.Errorf("its model is %q, and that of an earlier file is %q: import them apart", model, im.Model)
	}
	earlier, given := im.Limits.Fields(), im.given.Fields()
	for i, field := range limits.Fields() {
		if before := *earlier[i].Value; *field.Value != 0 && before != 0 && *field.Value != before && *given[i].Value == 0 && field.Name != "kv_blocks" {
			return fmt.Errorf("its %s is %d, and that of an earlier file is %d: import them apart", field.Name, *field.Value, before)
		}
	}
	im.Limits = im.Limits.Or(limits)
	return nil
}
