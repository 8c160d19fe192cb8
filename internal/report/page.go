// Package report draws bucket sets and benchmark runs as one HTML file that needs no network and
// runs no script.
package report

import (
	_ "embed"
	"fmt"
	"html/template"
	"io"
	"math"
	"strconv"
	"strings"

	"golang.org/x/text/language"
	"golang.org/x/text/message"
)

var (
	//go:embed page.html
	pageSource string
	//go:embed page.css
	styleSheet template.CSS
)

// page is all that the template sees. Every string in it is text, which the template escapes.
type page struct {
	Kind, Title string
	Facts       []fact
	Sections    []section
	Style       template.CSS
}

type fact struct{ Name, Value string }

type section struct {
	Title, Intro string
	Warnings     []string
	Tiles        []tile
	Cards        []card
}

// tile is one headline figure. Tone is "good", "bad" or empty; the words always say it too.
type tile struct{ Label, Before, Value, Note, Tone string }

// card holds a chart, a table or neither.
type card struct {
	Title, Note string
	Wide        bool
	Chart       *chart
	Table       *grid
}

// grid is a table. Its first column is text and the others are figures, unless Prose is set.
type grid struct {
	Head  []string
	Rows  []row
	Prose bool
}

// row ends in a bar if BarPct is above 0.
type row struct {
	Cells  []string
	BarPct float64
}

func (g *grid) add(cells ...string) { g.Rows = append(g.Rows, row{Cells: cells}) }

// cut keeps the first rows of g, and says how many it left out.
func (g *grid) cut(most int) *grid {
	if more := len(g.Rows) - most; more > 0 {
		g.Rows = g.Rows[:most]
		g.add(append([]string{"and " + whole(more) + " more"}, make([]string, len(g.Head)-1)...)...)
	}
	return g
}

// Write renders the report on up to two sets and up to two runs; with two, the first is "before".
// The same input gives the same bytes.
func Write(w io.Writer, sets []Set, runs []Run) error {
	if len(sets) > 2 || len(runs) > 2 || len(sets)+len(runs) == 0 {
		return fmt.Errorf("got %d bucket files and %d runs: a report takes one or two of either or both", len(sets), len(runs))
	}
	p := page{Style: styleSheet}
	if len(sets) > 0 {
		p.addSets(sets)
	}
	if len(runs) > 0 {
		p.addRuns(runs)
	}
	layout, err := template.New("page").Parse(pageSource) // not at start-up, which every command pays for
	if err != nil {
		return err
	}
	return layout.Execute(w, p)
}

func whole[N int | int64](n N) string { return message.NewPrinter(language.English).Sprintf("%d", n) }

func percent(pct float64) string { return fmt.Sprintf("%.1f%%", pct) }

func share(part, all float64) float64 {
	if all == 0 {
		return 0
	}
	return 100 * part / all
}

// figure gives x with three significant digits or more, and no exponent.
func figure(x float64) string {
	if x == 0 || x >= 100 {
		return whole(int64(math.Round(x)))
	}
	text := strconv.FormatFloat(x, 'f', max(1, 2-int(math.Floor(math.Log10(math.Abs(x))))), 64)
	return strings.TrimSuffix(strings.TrimRight(text, "0"), ".")
}

// compact gives a round count in the room of a tick.
func compact(x float64) string {
	unit := 0
	for ; x >= 1000 && unit < 4; unit++ {
		x /= 1000
	}
	return figure(x) + []string{"", "k", "M", "G", "T"}[unit]
}

func millis(ms float64) string {
	if ms >= 1000 {
		return figure(ms/1000) + " s"
	}
	return figure(ms) + " ms"
}
