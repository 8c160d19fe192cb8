// Package importer makes a recording from the logs and profiler files that an engine has left
// behind. It reads them in constant memory, by the rules in the engine's definition.
package importer

import (
	"bytes"
	"cmp"
	"fmt"
	"hash/crc32"
	"io"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate/costfit"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/engines"
	"github.com/bucketwarm/bucketwarm/internal/engines/enginelog"
	"github.com/bucketwarm/bucketwarm/internal/engines/known"
	"github.com/bucketwarm/bucketwarm/internal/files/lines"
	"github.com/bucketwarm/bucketwarm/internal/files/table"
)

// Input is a saved log or profiler file.
type Input struct {
	Name string
	io.Reader
}

// Options say what the files may leave unsaid.
type Options struct {
	// Origin names the engine. Whatever else it has beats the files.
	Origin configfiles.Origin
	// DecodeLogInterval is as in [enginelog.Options].
	DecodeLogInterval int
}

// Imported is what some saved files say.
type Imported struct {
	// Recording has no usage if they hold no steps. Its runs are named by each file's checksum.
	configfiles.Recording
	// Channel names where the steps were read from.
	Channel string
	// Facts are those of the last log.
	Facts   enginelog.Facts
	Warmups []enginelog.Warmup

	engine engines.Definition
}

// RequireSteps explains files in which the engine reported no step.
func (im Imported) RequireSteps() error {
	if len(im.Usage) > 0 {
		return nil
	}
	return fmt.Errorf("no steps of %s found: %s; then send it traffic", im.Engine, im.engine.Saved.Advice)
}

// Cost fits a cost model to the times in the files.
func (im Imported) Cost() (*bucketing.CostModel, error) {
	cost := costfit.FromTimes(im.Times, im.blockSize())
	if len(cost.Measured) > 0 || cost.Compile.Known() || cost.Memory.Known() {
		return cost, nil
	}
	advice := cmp.Or(im.engine.Saved.TimesAdvice, im.engine.Saved.Advice)
	return nil, fmt.Errorf("the files show too few times to fit a cost to: %s", advice)
}

func (im Imported) blockSize() int { return cmp.Or(im.Limits.BlockSize, im.engine.Saved.BlockSize) }

// profiler is the channel of profiler files.
var profiler = engines.Channel{Name: "profiler"}

// Import reads an engine's files. Steps come only from the best channel among them, since the
// others repeat it.
func Import(options Options, inputs ...Input) (Imported, error) {
	engine, err := known.Find(options.Origin.Engine)
	if err := cmp.Or(err, options.Origin.Limits.Validate()); err != nil {
		return Imported{}, err
	}
	if engine.Saved == nil {
		return Imported{}, fmt.Errorf("cannot import from %s, which writes no log of its steps", engine.Name)
	}
	im := importer{options: options, found: map[engines.Channel]*steps{}}
	im.engine, im.Origin = engine, options.Origin
	if engine.Saved.NewProfileReader != nil {
		im.profiles = engine.Saved.NewProfileReader()
	}
	var profiles []Input
	for _, input := range inputs {
		text, err := table.Text(input, 0)
		if err != nil {
			return Imported{}, fmt.Errorf("%s: %w", input.Name, err)
		}
		input.Reader = text
		head, _ := text.Peek(4 << 10) // the next read reports an error
		if bytes.Contains(head, []byte(`"ph":`)) {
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
	im.learnEngine()
	im.takeBestChannel()
	return im.Imported, nil
}

type importer struct {
	Imported
	options  Options
	profiles engines.ProfileReader
	found    map[engines.Channel]*steps
}

// steps are those of one channel.
type steps struct {
	usage bucketing.Usage
	times bucketing.Times
	runs  map[string]int64
}

func (im *importer) warn(format string, args ...any) {
	im.Warnings = append(im.Warnings, fmt.Sprintf(format, args...))
}

func (im *importer) takeBestChannel() {
	im.Usage, im.Times = bucketing.Usage{}, bucketing.Times{}
	for _, warmup := range im.Warmups {
		took, bytes := warmup.Known()
		im.Times.Add(bucketing.Times{warmup.Bucket: {WarmupSeconds: took.Seconds(), GraphBytes: bytes}})
	}
	for _, channel := range []engines.Channel{profiler, im.engine.Saved.Steps, im.engine.Saved.Misses} {
		found := im.found[channel]
		if found == nil {
			continue
		}
		im.Usage, im.Runs, im.Channel = found.usage, found.runs, channel.Name
		im.Times.Add(found.times)
		if channel.Caveat != "" {
			im.warn("%s", channel.Caveat)
		}
		return
	}
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// checksum is a writer that names a file by its content, so that a copy is known for one.
type checksum struct {
	sum  uint32
	size int
}

func (c *checksum) Write(chunk []byte) (int, error) {
	c.sum = crc32.Update(c.sum, castagnoli, chunk)
	c.size += len(chunk)
	return len(chunk), nil
}

func (c *checksum) runID() string { return fmt.Sprintf("import-%08x-%x", c.sum, c.size) }

func (im *importer) add(
	channel engines.Channel, input Input, run string, usage bucketing.Usage, times bucketing.Times,
) {
	if len(usage) == 0 || channel.Name == "" {
		return
	}
	if im.found[channel] == nil {
		im.found[channel] = &steps{usage: bucketing.Usage{}, times: bucketing.Times{}, runs: map[string]int64{}}
	}
	found := im.found[channel]
	if found.runs[run] > 0 {
		im.warn("%s is a copy of an earlier file, and is counted once", input.Name)
		return
	}
	found.runs[run] = usage.Steps()
	found.usage.Add(usage)
	found.times.Add(times)
}

func (im *importer) readLog(input Input) error {
	byShape := bucketing.Times{}
	log := im.engine.NewLog(enginelog.Options{
		SpeculativeTokens: im.options.Origin.Limits.SpeculativeTokens,
		DecodeLogInterval: im.options.DecodeLogInterval,
		OnTime: func(shape bucketing.Shape, took time.Duration) {
			byShape.Observe(shape, took.Seconds()*1000)
		},
	})
	var sum checksum
	filter := lines.NewFilter(io.Discard, log.Line)
	_, err := io.CopyBuffer(io.MultiWriter(filter, &sum), input, make([]byte, 128<<10))
	if err := cmp.Or(err, filter.Close()); err != nil {
		return err
	}
	im.Facts = log.Facts()
	if err := im.agree(im.Facts.Model, im.Facts.Limits); err != nil {
		return err
	}
	for _, note := range im.Facts.Notes {
		im.warn("%s: %s", input.Name, note)
	}
	for _, caveat := range im.Facts.Caveats {
		im.warn("%s %s", input.Name, caveat)
	}
	im.Warmups = append(im.Warmups, log.Warmups()...)
	im.add(im.engine.Saved.Steps, input, sum.runID(), log.TakeUsage(), im.byBucket(byShape))
	im.add(im.engine.Saved.Misses, input, sum.runID(), log.TakeMisses(), nil)
	return nil
}

// byBucket moves the times of a log's shapes to the buckets that they ran in. It returns nil if the
// log does not show those.
func (im *importer) byBucket(byShape bucketing.Times) bucketing.Times {
	rules, err := im.engine.NewRules(im.Limits, bucketing.Defaults{Version: im.Facts.Version})
	if err != nil {
		return nil
	}
	held, _ := rules.Load(im.Facts.Listed)
	router := bucketing.NewRouter(rules, held)
	times := bucketing.Times{}
	for shape, timing := range byShape {
		if route := router.Route(shape); !route.Missed() {
			times.Add(bucketing.Times{route.Bucket: timing})
		}
	}
	return times
}

// learnEngine takes the version, the device and the own list from the last log. The list holds only
// for the limits in that log.
func (im *importer) learnEngine() {
	facts := im.Facts
	im.EngineVersion = cmp.Or(im.EngineVersion, facts.Version)
	im.Device = cmp.Or(im.Device, facts.Device)
	if !facts.ListIsOwn || len(facts.Listed) == 0 || facts.Limits.Or(im.Limits) != im.Limits {
		return
	}
	// The rules refuse a list that the log shows only in part.
	if rules, err := im.engine.NewRules(im.Limits, bucketing.Defaults{OwnList: facts.Listed}); err == nil {
		im.OwnList = rules.Default()
	}
}

func (im *importer) readProfile(input Input) error {
	if im.profiles == nil {
		return fmt.Errorf("this is a profiler file, which %s does not write: check --engine", im.engine.Name)
	}
	var sum checksum
	times := costfit.NewCollector(im.blockSize())
	profile, err := im.profiles(io.TeeReader(input, &sum), im.Limits, times.AddStep)
	if err != nil {
		return err
	}
	if err := im.agree("", profile.Limits); err != nil {
		return err
	}
	if profile.Repeat {
		im.warn("%s has the same steps as an earlier file, as the ranks of one group do, and is left out", input.Name)
		return nil
	}
	im.add(profiler, input, sum.runID(), profile.Usage, times.Times())
	return nil
}

// agree takes a file's model and limits, and refuses those that contradict an earlier file's.
func (im *importer) agree(model string, limits bucketing.Limits) error {
	im.Model = cmp.Or(im.Model, model)
	if model != "" && model != im.Model {
		return fmt.Errorf("its model is %q, and that of an earlier file is %q: import them apart", model, im.Model)
	}
	earlier, given := im.Limits.Fields(), im.options.Origin.Limits.Fields()
	for i, field := range limits.Fields() {
		before := *earlier[i].Value
		// The size of the cache varies from start to start.
		mayDiffer := *given[i].Value != 0 || field.Name == "kv_blocks"
		if *field.Value != 0 && before != 0 && *field.Value != before && !mayDiffer {
			return fmt.Errorf("its %s is %d, and that of an earlier file is %d: import them apart",
				field.Name, *field.Value, before)
		}
	}
	im.Limits = im.Limits.Or(limits)
	return nil
}
