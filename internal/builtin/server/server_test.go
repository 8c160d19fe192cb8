package server

import (
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/bucketwarm/bucketwarm/configfiles"
	"github.com/bucketwarm/bucketwarm/warmup"
)

func (r *running) wantStatuses(t *testing.T, want map[string]int) {
	t.Helper()
	for path, status := range want {
		if got := r.get(path); got.status != status {
			t.Errorf("%s gave %v, want %d", path, got, status)
		}
	}
}

func TestListensAtOnceAndIsReadyWhenWarm(t *testing.T) {
	config := configFor()
	turns := gatePasses(&config)
	r := launch(t, must(New(config)))
	turns <- struct{}{}
	eventually(t, func() bool { return r.get("/metrics").is(http.StatusOK, "warmup_buckets_done 1\n") })
	r.wantStatuses(t, map[string]int{"/livez": 200, "/readyz": 503, "/health": 503, "/v1/models": 200})
	if got := r.post(`{"prompt": "a"}`); got.status != http.StatusServiceUnavailable {
		t.Errorf("a request during warmup gave %v", got)
	}

	close(turns)
	<-r.Warm()
	r.wantStatuses(t, map[string]int{
		"/readyz": 200, "/health": 200, "/usage": 404, "/report": 200, "/v1/completions": 405,
	})
}

func TestReadyAtCoverAnswersAlikeWhileACompileIsStuck(t *testing.T) {
	config := configFor()
	config.ReadyAt = warmup.ReadyAtCover
	turns := gateCompiles(&config)
	turns <- struct{}{} // one bucket for each phase
	turns <- struct{}{}
	r := start(t, config)
	r.wantStatuses(t, map[string]int{"/readyz": 200})

	request := fmt.Sprintf(`{"prompt": ["a", %q], "n": 2, "max_tokens": 6, "seed": 1}`, strings.Repeat("b", 250))
	early := parseCompletion(r.post(request).body)
	if status := r.Status(); status.Graphs != 2 || status.Misses != 0 || len(early.Choices) != 4 {
		t.Fatalf("got %+v with the status %+v", early, status)
	}

	close(turns)
	eventually(t, func() bool { return r.Status().WarmupSeconds > 0 })
	if status := r.Status(); status.Graphs != len(r.Rules().Default()) || status.Warmed != status.ToWarm {
		t.Errorf("in the end the status is %+v", status)
	}
	for i, late := range parseCompletion(r.post(request).body).Choices {
		if late.Text != early.Choices[i].Text {
			t.Errorf("choice %d was %q, and is now %q", i, early.Choices[i].Text, late.Text)
		}
	}
}

func TestARecordingHoldsTheTimesOfStepsAndOfTheWarmup(t *testing.T) {
	path := filepath.Join(t.TempDir(), "usage.csv")
	r := start(t, configFor("BUCKETWARM_RECORD="+path))
	r.post(fmt.Sprintf(`{"prompt": %q, "max_tokens": 10}`, strings.Repeat("a", small.MaxNumBatchedTokens)))
	r.shutdown()
	if err := r.wait(); err != nil {
		t.Fatal(err)
	}

	times := must(configfiles.ReadUsage(path)).Times
	var timedPasses int64
	for _, bucket := range r.Rules().Default() {
		timedPasses += times[bucket].Steps.Count()
		if times[bucket].WarmupSeconds <= 0 {
			t.Errorf("%v has no warmup time", bucket)
		}
	}
	if timedPasses != 10 {
		t.Errorf("%d of 10 passes were timed", timedPasses)
	}
}

func TestShutdownDrainsAndThenSaves(t *testing.T) {
	for name, test := range map[string]struct {
		timeout   time.Duration
		ending    string
		wantSteps int64
	}{
		"in time":     {timeout: time.Minute, ending: "[DONE]", wantSteps: 20},
		"out of time": {timeout: 0, ending: "shutting down", wantSteps: 1},
	} {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "b.yaml")
			config := configFor("VLLM_HPU_CALIBRATE_BUCKETS=1", "VLLM_HPU_BUCKET_CFG="+path)
			config.DrainTimeout = test.timeout
			turns := gatePasses(&config)
			r := start(t, config)
			turns <- struct{}{}
			response := r.open(`{"prompt": "a", "max_tokens": 20, "stream": true}`) //nolint:bodyclose // closed below

			r.shutdown()
			if test.timeout > 0 {
				eventually(t, func() bool { return r.get("/readyz").status == http.StatusServiceUnavailable })
				if got := r.post(`{"prompt": "a"}`); got.status != http.StatusServiceUnavailable {
					t.Errorf("a request during the drain gave %v", got)
				}
				close(turns)
			}
			if got := readReply(response); !got.is(http.StatusOK, test.ending) {
				t.Errorf("the stream lacks %q: %v", test.ending, got)
			}
			if err := r.wait(); err != nil {
				t.Fatal(err)
			}
			saved := must(configfiles.ReadUsage(configfiles.UsagePath(path)))
			if got := saved.Usage.Steps(); got != test.wantSteps {
				t.Errorf("saved %d steps, want %d", got, test.wantSteps)
			}
		})
	}
}
