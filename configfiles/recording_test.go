package configfiles

import (
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"
	"pgregory.net/rapid"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/internal/testkit/seeded"
)

const usageHeader = "phase,batch_size,query_len,blocks,count\n"

func overwrite(t testing.TB, path, text string) {
	t.Helper()
	must(t, os.WriteFile(path, []byte(text), 0o600))
}

var anyTiming = rapid.Custom(func(t *rapid.T) bucketing.Timing {
	timing := bucketing.Timing{
		WarmupSeconds: rapid.Float64Range(0, 1e4).Draw(t, "seconds"),
		GraphBytes:    rapid.Int64Range(0, 1<<40).Draw(t, "bytes"),
	}
	if rapid.Bool().Draw(t, "ran") {
		bins := rapid.IntRange(bucketing.MinBin, bucketing.MaxBin)
		timing.Steps = rapid.MapOfN(bins, rapid.Int64Range(1, 1<<40), 1, 10).Draw(t, "steps")
	}
	return timing
})

func TestAnyRecordingSurvivesTheDiskAndHTTP(t *testing.T) {
	var want Recording
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { want.ServeHTTP(w, r) }))
	defer server.Close()
	output := Output{Path: filepath.Join(t.TempDir(), "u.usage.csv"), Force: true}
	seeded.Check(t, func(t *rapid.T) {
		usage := rapid.MapOf(anyShape, rapid.Int64Range(1, 1<<40)).Draw(t, "usage")
		want = NewRecording(anyOrigin.Draw(t, "origin"), NewRunID(), usage)
		want.Times = rapid.MapOfN(anyShape, anyTiming, 1, 5).Draw(t, "times")

		fetched, err := fetchUsage(t.Context(), server.Client(), usageURL(server.URL))
		must(t, errors.Join(err, output.WriteUsage(t.Context(), want)))
		equal(t, fetched, want)
		read, err := ReadUsage(output.Path)
		must(t, err)
		equal(t, read, want)

		var body bytes.Buffer
		must(t, want.WriteTable(&body))
		plain, err := DecodeUsage("replica", &body, want.Header())
		must(t, err)
		plain.OwnList, plain.Times = want.OwnList, want.Times
		equal(t, plain, want)
	})
}

func TestOtherClientsGetThePlainTableAndASmallHeader(t *testing.T) {
	recording := NewRecording(Origin{Engine: "e", OwnList: linearList()}, "a", bucketing.Usage{decode(1, 8): 3})
	recording.Times = someTimes()
	request := httptest.NewRequest(http.MethodGet, "/usage", nil)
	request.Header.Set("Accept", "*/*")
	reply := httptest.NewRecorder()
	recording.ServeHTTP(reply, request)
	equal(t, reply.Body.String(), usageHeader+"decode,1,1,8,3\n")
	equal(t, reply.Header().Get("Content-Type"), "text/csv")
	equal(t, reply.Header().Get(OriginHeader), `{"engine":"e","runs":{"a":3}}`)
}

func TestSavedTimesAreBoundedAndKeepTheBusiestBuckets(t *testing.T) {
	wide := bucketing.Histogram{}
	for bin := range bucketing.MaxBin {
		wide[bin] = 1000
	}
	for buckets, timing := range map[int]bucketing.Timing{2 * maxTimedBuckets: {WarmupSeconds: 1}, 500: {Steps: wide}} {
		busiest := bucketing.Timing{Steps: bucketing.Histogram{0: 1 << 40}}
		times := bucketing.Times{prefill(1, 2, 0): busiest}
		for blocks := range buckets {
			times[decode(1, blocks)] = timing
		}
		path := filepath.Join(t.TempDir(), "u.usage.csv")
		must(t, WriteUsage(path, Recording{Times: times}))
		got, err := ReadUsage(path)
		must(t, err)
		equal(t, got.Times[prefill(1, 2, 0)], busiest)
		if kept := len(got.Times); kept < buckets/2 || kept >= buckets {
			t.Errorf("%d of %d buckets were kept", kept, buckets)
		}
	}
}

func TestFaultsInAnOrigin(t *testing.T) {
	const times = "version: 2\ntimes: |\n  phase,batch_size,query_len,blocks,warmup_seconds,graph_bytes,step_bins\n"
	for origin, want := range map[string]string{
		times + "  decode,1,1,8,0,0,999:1":                 `:4: times: step_bins has "999:1"`,
		times + "  decode,1,1,8,0,0,1:1 1:2":               `:4: times: step_bins has "1:2"`,
		times + "  decode,1,1,8,-1,0,":                     `:4: times: warmup_seconds "-1" is negative`,
		times + "  decode,1,1,8,0,0,\n  decode,1,1,8,0,0,": ":5: times: (decode, 1, 8) comes twice",
		"runs: {a: 1, a: 2}":                               `:1: runs has the key "a" twice`,
		"planned: true":                                    `:1: the file has the unknown key "planned"`,
	} {
		path := saved(t, "u.csv", usageHeader)
		overwrite(t, originPath(path), origin)
		_, err := ReadUsage(path)
		wantError(t, err, "u.csv.origin"+want)
	}
}

func TestAnOriginKnowsItsTable(t *testing.T) {
	path := filepath.Join(fixtures(t, "v2"), "buckets.usage.csv")
	overwrite(t, path, "\ufeffCount;Phase;batch_size;query_len;blocks\r\n"+
		"40.0;decode;3;1;20\r\n1;prefill;1;2048;16\r\n1;prefill;1;300;0\r\n1;prompt;1;300;0\r\n")
	recording, err := ReadUsage(path)
	must(t, err)
	equal(t, recording.Runs, fixtureRuns)

	// This table has as many steps and shapes.
	overwrite(t, path, usageHeader+"prefill,1,301,0,2\nprefill,1,2048,16,1\ndecode,3,1,20,40\n")
	_, err = ReadUsage(path)
	wantError(t, err, "buckets.usage.csv.origin was written for another table")
	equal(t, errors.Is((&Store{UsagePath: path}).Check(), ErrOtherOrigin), true)

	// The way on that the error names.
	overwrite(t, originPath(path), strings.Replace(textOf(t, originPath(path)), "\ntable:", "\n#", 1))
	_, err = ReadUsage(path)
	must(t, err)
}

func TestAKillBetweenTheTwoWritesIsNoFalseAlarm(t *testing.T) {
	path := filepath.Join(fixtures(t, "v1"), "buckets.usage.csv")
	before := textOf(t, path)
	for range 2 {
		_, err := step(t, &Store{UsagePath: path, RunID: NewRunID()}, 1)
		must(t, err)
		overwrite(t, path, before)
		recording, err := ReadUsage(path)
		must(t, err)
		equal(t, recording.Usage, fixtureUsage)
		equal(t, recording.Origin, version1Origin)
	}
}

func TestAConcurrentReaderIsNoFalseAlarm(t *testing.T) {
	path := filepath.Join(t.TempDir(), "b.txt")
	store := newStore(path)
	_, err := store.Add(t.Context(), Traffic{Usage: manyShapes(2000), Used: bucketing.Set{decode(1, 1)}})
	must(t, err)
	done := make(chan error, 1)
	go func() {
		var errs []error
		for n := range 40 {
			_, err := step(t, store, 1+n)
			errs = append(errs, err)
		}
		done <- errors.Join(errs...)
	}()
	for len(done) == 0 {
		got := onDisk(t, path)
		equal(t, got.File.Origin, running)
		equal(t, got.Recording.Origin, running)
	}
	must(t, <-done)
}

func TestAVersion1OriginIsCheckedByItsRuns(t *testing.T) {
	const refused, doubted, fine = "refused", "doubted", "fine"
	for name, c := range map[string]struct{ runs, row, want string }{
		"the same steps":        {"a: 5000", "decode,8,1,9,5000", fine},
		"a kill lost a save":    {"a: 5100", "decode,8,1,9,5000", fine},
		"steps of no known run": {"a: 100", "decode,8,1,9,5000", doubted},
		"far fewer steps":       {"a: 9000", "decode,8,1,9,5000", refused},
		"past the limits":       {"a: 5100", "decode,16,1,9,5000", refused},
		"a simulation and more": {"simulated-0: 4999", "decode,8,1,9,5000", doubted},
		"another simulation":    {"simulated-0: 5001", "decode,8,1,9,5000", refused},
		"another import":        {"import-0-0: 5001", "decode,8,1,9,5000", refused},
	} {
		path := saved(t, "u.csv", usageHeader+c.row)
		overwrite(t, originPath(path), "version: 1\nlimits: {max_num_seqs: 8}\nruns: {"+c.runs+"}")
		recording, err := ReadUsage(path)
		got := fine
		if errors.Is(err, ErrOtherOrigin) {
			got = refused
		} else if err != nil || recording.Warnings != nil {
			got = doubted
		}
		equal(t, name+": "+got, name+": "+c.want)
	}
}

func TestAListIgnoresTheOriginOfOtherBuckets(t *testing.T) {
	path := filepath.Join(fixtures(t, "v2"), "buckets.txt")
	overwrite(t, path, "(2, 1, 8)\n")
	file, err := ReadFile(path)
	must(t, err)
	equal(t, file, File{Buckets: bucketing.Set{decode(2, 8)}, Warnings: file.Warnings})
	wantError(t, errors.New(strings.Join(file.Warnings, "")), "buckets.txt.origin was written for other buckets")
}

func TestMergeOfMoreThanMemoryHoldsIsExact(t *testing.T) {
	usage := manyShapes(1000)
	kept := stash{inMemory: stashMemoryBytes - 30_000}
	defer kept.close()
	var m merger
	for i := range 12 {
		recording := NewRecording(running, fmt.Sprint(i%6), usage)
		recording.Times = someTimes()
		reload, err := kept.put(recording)
		must(t, errors.Join(err, m.add(Input[Recording]{Value: recording}, reload)))
	}
	sum, repeated, err := m.finish()
	must(t, err)
	equal(t, kept.fileSize > 0 && kept.inMemory <= stashMemoryBytes, true)
	equal(t, len(repeated), 6)
	equal(t, sum.Usage.Steps(), 6*usage.Steps())
	equal(t, sum.Times[decode(8, 128)].Steps, bucketing.Histogram{-3: 6, 53: 180, 54: 54})
}

func TestMergesIntoOneFileTakeTurns(t *testing.T) {
	output := Output{Path: filepath.Join(t.TempDir(), "all.txt")}
	must(t, output.WriteFile(t.Context(), File{Buckets: bucketing.Set{decode(1, 0)}}))
	var group errgroup.Group
	for n := range 8 {
		part := saved(t, "part.txt", fmt.Sprintf("(1, 1, %d)", 1+n))
		group.Go(func() error {
			_, err := output.UniteFiles(t.Context(), []string{part, output.Path})
			return err
		})
	}
	must(t, group.Wait())
	file, err := ReadFile(output.Path)
	must(t, err)
	equal(t, len(file.Buckets), 9)
}
