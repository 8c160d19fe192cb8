package bench

import (
	"math"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// These tests only work out addresses. Nothing connects to them.

func TestAPastedAddress(t *testing.T) {
	for _, test := range []struct {
		base   string
		pasted Pasted
		want   string
	}{
		{"", Pasted{Serve: true}, "http://127.0.0.1:8000"},
		{"", Pasted{Port: 9}, "http://127.0.0.1:9"},
		{"", Pasted{Host: "::1"}, "http://[::1]:8000"},
		{"", Pasted{Host: "a", Port: 9, Endpoint: "/v1/chat/completions"}, "http://a:9/v1/chat/completions"},
		{"https://b/v1/", Pasted{Host: "a", Endpoint: "v1/completions"}, "https://b/v1/completions"},
	} {
		got, err := test.pasted.url(test.base)
		if got != test.want || err != nil {
			t.Errorf("%+v: got %s and %v", test, got, err)
		}
	}
}

func TestAPastedWorkloadHasTheDefaultsOfVLLM(t *testing.T) {
	atOnce := math.Inf(1)
	for _, test := range []struct {
		pasted      Pasted
		given, want workload.Spec
	}{
		{Pasted{Port: 9}, workload.Spec{Trace: "t"}, workload.Spec{Trace: "t"}},
		{Pasted{Serve: true}, workload.Spec{}, workload.Spec{Requests: 1000, Rate: atOnce, Input: 1024, Output: 128}},
		{
			Pasted{Port: 9, Dataset: "random"},
			workload.Spec{Duration: time.Minute, Rate: 2, Input: 5},
			workload.Spec{Duration: time.Minute, Rate: 2, Input: 5, Output: 128},
		},
		{
			Pasted{Serve: true, Dataset: "sharegpt"},
			workload.Spec{Trace: "t", Requests: 7},
			workload.Spec{Trace: "t", Requests: 7, Rate: atOnce},
		},
	} {
		options := Options{Workload: test.given}
		err := options.Adopt(test.pasted)
		diff := cmp.Diff(test.want, options.Workload, cmp.Comparer(func(a, b workload.Columns) bool { return a == b }))
		if diff != "" || err != nil {
			t.Errorf("%+v: %v %s", test.pasted, err, diff)
		}
	}
}

func TestWhatCannotBeAdoptedIsRefused(t *testing.T) {
	for pasted, want := range map[Pasted]string{
		{}:                                 "give the server's address",
		{Serve: true, Dataset: "hf"}:       "want random, sharegpt or burstgpt",
		{Serve: true, Dataset: "sharegpt"}: "give --dataset-path",
		{Serve: true, Endpoint: "/v1/embeddings"}: "want /v1/completions",
	} {
		err := new(Options).Adopt(pasted)
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want %s", pasted, err, want)
		}
	}
}
