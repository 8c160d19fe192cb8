package admin

import (
	"bytes"
	"net/http"

	"github.com/bucketwarm/bucketwarm/internal/report"
)

// liveReport is the handler of /report. A report includes a plan, which takes a core for up to a few
// seconds beside the engine, so only one is made at a time.
func liveReport(source Source) http.HandlerFunc {
	busy := make(chan struct{}, 1)
	render := func(r *http.Request, status Status) ([]byte, error) {
		select {
		case busy <- struct{}{}:
			defer func() { <-busy }()
		case <-r.Context().Done():
			return nil, r.Context().Err()
		}
		recording, _ := source.Recording()
		var page bytes.Buffer
		err := report.WriteLive(&page, status.Rules, status.Buckets, recording, status.Criteria)
		return page.Bytes(), err
	}

	return func(w http.ResponseWriter, r *http.Request) {
		status := source.Status()
		if status.Rules == nil {
			http.Error(w, "the engine's buckets are not known yet; try again once it is ready, or see its log",
				http.StatusServiceUnavailable)
			return
		}
		page, err := render(r, status)
		if err != nil {
			http.Error(w, "make the report: "+err.Error(), http.StatusInternalServerError)
			return
		}
		w.Header().Set("Content-Type", "text/html; charset=utf-8")
		w.Header().Set("Cache-Control", "no-store")
		_, _ = w.Write(page) // it fails only if the client has left
	}
}
