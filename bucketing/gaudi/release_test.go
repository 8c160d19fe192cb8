package gaudi_test

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/gaudi"
)

// Each line of the fixture has the graphs that one version's own bucketing classes made for some
// settings, hybrid models and speculative decoding among them.
func TestEstimatesMatchEachRelease(t *testing.T) {
	data, err := os.ReadFile("testdata/releases.jsonl")
	if err != nil {
		t.Fatal(err)
	}
	if len(data) == 0 {
		t.Fatal("the fixture is empty")
	}
	for line := range strings.Lines(string(data)) {
		var want struct {
			bucketing.Limits
			Version         string
			Strategy        bucketing.Strategy
			Prefill, Decode [][3]int
		}
		if err := json.Unmarshal([]byte(line), &want); err != nil {
			t.Fatal(err)
		}
		rules := newRules(t, want.Limits, bucketing.Defaults{Version: want.Version, Strategy: want.Strategy})
		graphs := bucketing.Graphs(rules, rules.Default())
		if diff := cmp.Diff(setOf(want.Prefill, want.Decode), graphs); diff != "" {
			t.Errorf("%s %s %+v:\n%s", want.Version, want.Strategy, want.Limits, diff)
		}
	}
}

func TestVersionsAreTakenAsPeopleWriteThem(t *testing.T) {
	for version, want := range map[string]string{
		"": "0.26", "v0.24.0": "0.24", "0.19.1.post1": "0.19", "0.20.1rc0": "0.19", "0.31": "0.26", "1.0": "0.26",
		"main": "main", "0.27.0.dev0": "main",
	} {
		rules := newRules(t, limits, bucketing.Defaults{Version: version})
		if got := bucketing.TraitsOf(rules).Estimate; got != want {
			t.Errorf("%q is taken for %q, want %q", version, got, want)
		}
	}
	for _, version := range []string{"0.2", "0.17.1", "26", "latest"} {
		_, err := gaudi.New(limits, bucketing.Defaults{Version: version})
		if err == nil || !strings.Contains(err.Error(), version) {
			t.Errorf("%q gave %v", version, err)
		}
	}
}

func setOf(prefills, decodes [][3]int) bucketing.Set {
	var set bucketing.Set
	for _, sizes := range prefills {
		set = append(set, shapeOf(bucketing.Prefill, sizes))
	}
	for _, sizes := range decodes {
		set = append(set, shapeOf(bucketing.Decode, sizes))
	}
	return set
}
