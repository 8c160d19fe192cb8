package report

import (
	_ "embed"
	"html/template"
	"io"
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
}

// Style serves the template.
func (page) Style() template.CSS { return styleSheet }

func (p page) write(w io.Writer) error {
	// The template is parsed here and not at start-up, which every command would pay for.
	layout, err := template.New("page").Parse(pageSource)
	if err != nil {
		return err
	}
	return layout.Execute(w, p)
}

type fact struct{ Name, Value string }

// section is a part of the page. Its fields are in the order in which they appear, and any may be
// left out.
type section struct {
	Title, Intro string
	Answer       *answer
	Warnings     []string
	Tiles        []tile
	Footnotes    []string
	Cards        []card
}

// tone colours a figure or an answer. The words always say the same.
type tone string

const (
	neutral tone = ""
	good    tone = "good"
	caution tone = "caution"
	bad     tone = "bad"
	absent  tone = "absent" // the figure is unknown
)

// answer is what a reader should know if they read nothing else.
type answer struct {
	Tone     tone
	Headline string
	Reasons  []string
	// Advice says what to do, and Command is a line to run for that.
	Advice, Command string
}

// tile is one headline figure. Before is set in a comparison.
type tile struct {
	Label, Before, Value, Note string
	Tone                       tone
}

// newTile shows a figure of one thing, or of two as before and after.
func newTile[T any](label string, things []T, value func(T) string) tile {
	t := tile{Label: label, Value: value(things[len(things)-1])}
	if t.Value == unknown {
		t.Tone = absent
	}
	before := value(things[0])
	if len(things) == 2 && (before != unknown || t.Value != unknown) {
		t.Before = before
	}
	return t
}

// card holds a chart, a table or neither.
type card struct {
	Title, Note string
	Wide        bool
	Chart       *chart
	Table       *table
}

// table has text in its first column and figures in the others, unless it is all Prose.
type table struct {
	Head  []string
	Rows  []row
	Prose bool
	// Folded are further rows, which the reader can open. Omitted counts any beyond those.
	Folded  *table
	Omitted int
}

// row ends in a bar if BarPct is above 0.
type row struct {
	Cells  []string
	BarPct float64
}

func (t *table) add(cells ...string) { t.Rows = append(t.Rows, row{Cells: cells}) }

const (
	// openRows is the most rows of a list that a reader is asked to take in at once.
	openRows = 10
	// foldedRows keeps the page small enough for a browser, whatever the size of a set.
	foldedRows = 5000
)

// fold leaves the first rows of t open, and folds the rest.
func (t *table) fold() *table {
	if len(t.Rows) <= openRows {
		return t
	}
	rest := t.Rows[openRows:]
	kept := min(len(rest), foldedRows)
	t.Folded = &table{Head: t.Head, Prose: t.Prose, Rows: rest[:kept], Omitted: len(rest) - kept}
	t.Rows = t.Rows[:openRows]
	return t
}
