package report

import (
	"bytes"
	"context"
	"errors"
	"image/color"
	"image/png"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
	"github.com/bucketwarm/bucketwarm/calibrate/review"
	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
)

const hostile = `<script>document.body.remove()</script><img src="x">`

var (
	prefill = bucketing.PrefillShape
	decode  = bucketing.DecodeShape
	small   = bucketing.Limits{MaxNumSeqs: 8, MaxNumBatchedTokens: 512, MaxModelLen: 512, BlockSize: 128, KVBlocks: 32}
)

// newSet has the default set if it is given no buckets.
func newSet(
	t testing.TB, engine string, limits bucketing.Limits, usage bucketing.Usage, buckets ...bucketing.Shape,
) Set {
	t.Helper()
	cost := bucketing.ReferenceCost(limits.BlockSize)
	cost.Name = hostile
	origin := configfiles.Origin{Engine: engine, Model: hostile, Limits: limits}
	return resolve(t, review.Inputs{
		File:      configfiles.File{Origin: origin, Buckets: buckets, Criteria: bucketing.Criteria{Cost: cost}},
		FilePath:  "private/folder/buckets.yaml",
		Recording: configfiles.Recording{Usage: usage},
		UsagePath: "private/folder/day.usage.csv",
	})
}

func resolve(t testing.TB, inputs review.Inputs) Set {
	t.Helper()
	subject, err := review.Settings{}.Resolve(inputs)
	if err != nil {
		t.Fatal(err)
	}
	subject.File.Buckets = bucketing.NewSet(subject.File.Buckets...)
	if inputs.File.Buckets == nil {
		subject.File.Buckets = subject.Rules.Default()
	}
	return Set{Name: hostile, Subject: subject}
}

func newRun(requests int, slowdown time.Duration) Run {
	records := make([]results.Record, requests)
	for i := range records {
		ttft := slowdown * time.Duration(10+i%20) * time.Millisecond
		records[i] = results.Record{Start: time.Duration(i) * time.Second, TTFT: ttft, Latency: ttft + 8*time.Millisecond,
			ITLs: []time.Duration{8 * time.Millisecond}, InputTokens: 5, OutputTokens: 2}
	}
	return Run{hostile, results.Run{Summary: results.Summarize(records), Records: records}}
}

func render(t testing.TB, sets []Set, runs []Run) string {
	t.Helper()
	var out bytes.Buffer
	if err := Write(&out, sets, runs); err != nil {
		t.Fatal(err)
	}
	return out.String()
}

var tags = regexp.MustCompile(`(<[^>]*>|\s)+`)

func wantText(t *testing.T, html string, phrases ...string) {
	t.Helper()
	text := tags.ReplaceAllString(html, " ")
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			t.Errorf("the page lacks %q", phrase)
		}
	}
}

func comparison(t *testing.T) string {
	usage := bucketing.Usage{prefill(1, 128, 0): 10, decode(4, 16): 80, decode(8, 32): 10}
	return render(t, []Set{
		newSet(t, gaudi.Name, small, usage, prefill(1, 512, 0), prefill(1, 512, 4), decode(4, 16), decode(8, 32)),
		newSet(t, gaudi.Name, small, usage, prefill(1, 256, 0), prefill(1, 512, 4), decode(4, 16), decode(8, 4)),
	}, []Run{newRun(100, 1), newRun(100, 3)})
}

func TestPageStatesTheMeasures(t *testing.T) {
	wantText(t, comparison(t),
		"Graphs to warm 4 → 3",
		"Steps without a bucket 0 → 10 of 100 recorded",
		"Unsafe Some shapes have no bucket. 10 recorded steps would wait for a compile.",
		"bucketwarm plan day.usage.csv --engine vllm-gaudi --max-num-seqs 8",
		// 10 steps of 0.053 ms × 128 more tokens and 2.6e-6 ms × (256² - 128²) more pairs
		"(prefill, 1, 256) 10 69.1 ms 100.0%",
		"2 removed the busiest first bucket steps of all steps (prefill, 1, 512) 10 10.0% (decode, 8, 32) 10 10.0%",
		"10 decode steps without a bucket the busiest first batch size blocks recorded steps 8 32 10",
		"recorded steps 5-8 5-32 10",
		"(decode, 8, 4) dropped it has fewer blocks than sequences",
		"Mean time to first token 19.5 ms → 58.5 ms 3× as much",
		"Inter-token latency, P99 8 ms 8 ms",
	)
}

func TestEveryKindOfInputDraws(t *testing.T) {
	usage := bucketing.Usage{prefill(1, 100, 0): 3, decode(3, 0): 1, prefill(2, 9000, 70): 1}
	batched := small
	tiny := bucketing.Limits{MaxNumSeqs: 1, MaxNumBatchedTokens: 16, MaxModelLen: 16, BlockSize: 16, KVBlocks: 1}
	batched.MaxPrefillBatch = 4
	evenSizes := bucketing.Range{Min: 2, Step: 2, Max: 512}.Sizes()
	crowd, _ := bucketing.Product(bucketing.Prefill, []int{1}, evenSizes, []int{0, 1, 2})
	twoEngines := []Set{newSet(t, gaudi.Name, small, usage), newSet(t, "sglang", small, usage)}
	summaryOnly := newRun(10, 1)
	failed := Run{"failed", results.Run{Summary: results.Summarize([]results.Record{{Error: "refused"}})}}
	summaryOnly.Results.Records = nil
	for want, c := range map[string]struct {
		sets []Set
		runs []Run
	}{
		"No steps have been recorded":         {sets: []Set{newSet(t, "builtin", tiny, nil)}},
		"Prefill of several prompts":          {sets: []Set{newSet(t, gaudi.Name, batched, usage)}},
		"tokens in the step":                  {sets: []Set{newSet(t, "vllm", small, usage)}},
		"requests in the step":                {sets: twoEngines},
		"768 buckets, too many to tell apart": {sets: []Set{newSet(t, gaudi.Name, small, usage, crowd...)}},
		"Time to first token, P99 18.9 ms":    {runs: []Run{summaryOnly}},
		"did not serve the same tokens":       {runs: []Run{failed, newRun(1, 1)}},
	} {
		html := render(t, c.sets, c.runs)
		wantText(t, html, want)
		if bad := regexp.MustCompile(`private/|NaN|Inf|ZgotmplZ|%!|<script|<img|<link|https?:`).FindString(html); bad != "" {
			t.Errorf("the page with %q holds %q", want, bad)
		}
		if html != render(t, c.sets, c.runs) {
			t.Errorf("the page with %q changes from run to run", want)
		}
	}
}

func TestHeatLiesUnderItsBucket(t *testing.T) {
	set := judge(newSet(t, gaudi.Name, small, bucketing.Usage{decode(4, 16): 5}, decode(4, 16)))
	m, _ := newHeatMap(viewsOf(set.Rules)[1], []judged{set})
	c := m.card("", set, nil, key{}).Chart
	var cell path
	cell.box(box{left: m.x.at(15), bottom: m.y.at(3), right: c.Marks[0].X, top: c.Marks[0].Y})
	isCell := func(p *path) bool { return strings.HasPrefix(p.Class, "heat") && p.D() == cell.D() }
	if !slices.ContainsFunc(c.Paths, isCell) {
		t.Errorf("no heat at %s", cell.D())
	}
}

func TestInChromium(t *testing.T) {
	browser, err := exec.LookPath("chromium")
	if err != nil {
		t.Skip("needs chromium on PATH")
	}
	dir := t.TempDir()
	source, shot := filepath.Join(dir, "report.html"), filepath.Join(dir, "report.png")
	if err := os.WriteFile(source, []byte(comparison(t)), 0o600); err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	args := []string{
		"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
		"--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND",
		"--user-data-dir=" + filepath.Join(dir, "profile"), "--window-size=1240,1600", "--screenshot=" + shot, "--dump-dom",
	}
	if os.Geteuid() == 0 {
		args = append(args, "--no-sandbox") // the sandbox does not start as root
	}
	dom, err := exec.CommandContext(ctx, browser, append(args, "file://"+source)...).Output()
	encoded, readErr := os.ReadFile(shot)
	if err := errors.Join(err, readErr); err != nil {
		t.Fatal(err)
	}
	wantText(t, string(dom), "model &lt;script&gt;document.body.remove()&lt;/script&gt;&lt;img", "Padding against graphs")
	if bytes.Contains(dom, []byte("<script")) || bytes.Contains(dom, []byte("<img")) {
		t.Error("a name became an element")
	}

	picture, err := png.Decode(bytes.NewReader(encoded))
	if err != nil {
		t.Fatal(err)
	}
	pixels := map[color.Color]int{}
	for y := range picture.Bounds().Dy() {
		for x := range picture.Bounds().Dx() {
			pixels[color.RGBAModel.Convert(picture.At(x, y))]++
		}
	}
	for what, rgb := range map[string]color.RGBA{
		"the busiest cell": {0x18, 0x36, 0x79, 0xff},
		"a removed bucket": {0xd9, 0x73, 0x0d, 0xff},
		"an added bucket":  {0x0c, 0x94, 0x79, 0xff},
	} {
		if pixels[rgb] < 50 {
			t.Errorf("the screenshot has %d pixels of %s", pixels[rgb], what)
		}
	}
}

func BenchmarkWrite(b *testing.B) {
	limits := bucketing.Limits{
		MaxNumSeqs: 128, MaxNumBatchedTokens: 2048, MaxModelLen: 8192, BlockSize: 128, KVBlocks: 3584,
	}
	for i, name := range []string{"1x", "10x"} {
		random, usage, size := rand.New(rand.NewPCG(1, 1)), bucketing.Usage{}, 1+9*i
		for range 10_000 * size {
			batch := 1 + random.IntN(100)
			usage[decode(batch, batch+random.IntN(20*batch))]++
			usage[prefill(1, 1+random.IntN(2048), random.IntN(32))]++
		}
		sets, runs := []Set{newSet(b, gaudi.Name, limits, usage)}, []Run{newRun(10_000*size, 1), newRun(10_000*size, 2)}
		b.Run("buckets/"+name, func(b *testing.B) {
			for b.Loop() {
				render(b, sets, nil)
			}
		})
		b.Run("runs/"+name, func(b *testing.B) {
			for b.Loop() {
				render(b, nil, runs)
			}
		})
	}
}
