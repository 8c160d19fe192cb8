// Package progress draws a progress bar on one line of a terminal.
package progress

import (
	"fmt"
	"io"
	"strings"
	"sync"
	"time"
)

const (
	width    = 24                    // in columns
	interval = 50 * time.Millisecond // the least time between two drawings

	eraseLine = "\r\x1b[K"
	// Wrapping is off while the bar is drawn: a second line could not be erased.
	wrapOff, wrapOn = "\x1b[?7l", "\x1b[?7h"
)

// Bar is safe for concurrent use. A nil Bar draws nothing, which suits output that is no terminal.
type Bar struct {
	terminal io.Writer
	label    string

	mu    sync.Mutex
	drawn time.Time // zero while the bar is not on the screen
}

// New returns a bar that appears at its first Update.
func New(terminal io.Writer, label string) *Bar { return &Bar{terminal: terminal, label: label} }

// Update shows that done of total are done, followed by note. The bar clears itself at the end.
func (b *Bar) Update(done, total int, note string) {
	if b == nil || done >= total {
		b.Clear()
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if time.Since(b.drawn) < interval {
		return
	}
	b.drawn = time.Now()
	filled := width * done / total
	bar := strings.Repeat("=", filled) + strings.Repeat(" ", width-filled)
	line := fmt.Sprintf("%s [%s] %d/%d %s", b.label, bar, done, total, note)
	// The cursor ends on the first column, so that a log line takes the bar's place.
	fmt.Fprint(b.terminal, eraseLine+wrapOff+line+wrapOn+"\r")
}

// Clear erases the bar, until the next Update.
func (b *Bar) Clear() {
	if b == nil {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.drawn.IsZero() {
		fmt.Fprint(b.terminal, eraseLine)
		b.drawn = time.Time{}
	}
}
