package table

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"
	"testing"
	"testing/iotest"

	"golang.org/x/text/encoding/unicode"
)

var people = Options{Headers: []Header{
	{Required: []string{"name", "batch_size|bs", "seconds"}, Optional: []string{"extra"}},
}}

const clean = "name,batch_size,seconds\na,128,0.5\nb c,7,1e3\n"

func readAll(source io.Reader, options Options) (string, error) {
	rows, err := NewReader(source, "t.csv", options)
	if err != nil {
		return "", err
	}
	var got []string
	for rows.Next() {
		got = append(got, fmt.Sprint(rows.Text(0), "/", rows.Int(1), rows.Float(2), rows.Int(3)))
	}
	return strings.Join(got, "|"), errors.Join(rows.Err(), rows.Close())
}

func gzipped(t *testing.T, text string) string {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	if _, err := io.WriteString(w, text); errors.Join(err, w.Close()) != nil {
		t.Fatal(err)
	}
	return packed.String()
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	encoder := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder()
	utf16, err := encoder.String(strings.ReplaceAll(clean, ",", "\t"))
	if err != nil {
		t.Fatal(err)
	}
	for name, text := range map[string]string{
		"clean":                 clean,
		"BOM and quoted header": "\ufeff\"name\"" + clean[4:],
		"UTF-16 with tabs":      utf16,
		"gzip":                  gzipped(t, "\ufeff"+clean),
		"CRLF":                  strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":                    strings.ReplaceAll(clean, "\n", "\r"),
		"exponents":             "name,batch_size,seconds\na,1.280000000000000000e+02,5E-1\nb c,7E+00,1e3\n",
		"no last newline":       strings.TrimSpace(clean),
		"decimal commas":        "sep=;\nname;batch_size;seconds\na;128,0;0,5\nb c;7;1000,000\n",
		"letter case":           "NAME, Batch Size ,Seconds" + clean[23:],
		"alias":                 "name,bs,seconds" + clean[23:],
		"spaces":                "name , batch_size , seconds\n a , \"128\",\u00a00.5 \nb c, 7, 1e3\n",
		"empty rows":            "\n,,\nname,batch_size,seconds\n\na,128,0.5\n , ,\nb c,7,1e3\n,,\n\n",
		"title":                 "Report for \"May\", 2026\nname,of,report\n\n" + clean,
		"reordered":             "seconds,name,batch_size\n0.5,a,128\n1e3,b c,7\n",
		"empty columns":         ",name,batch_size,seconds,,\n,a,128,0.5,,\n,b c,7,1e3\n",
		"whole floats":          "name,batch_size,seconds\na,128.0,0.50\nb c,7.00,1000\n",
	} {
		if got, err := readAll(strings.NewReader(text), people); err != nil || got != "a/128 0.5 0|b c/7 1000 0" {
			t.Errorf("%s: got %q, %v", name, got, err)
		}
	}
}

func TestFaults(t *testing.T) {
	const header = "name,batch_size,seconds\n"
	for text, want := range map[string]string{
		"":                               "t.csv:1: no header: want a line with name,batch_size,seconds",
		"a,1,2\n":                        "t.csv:1: no header",
		"\nname,batchsz,seconds\n":       `t.csv:2: the header "name,batchsz,seconds" lacks batch_size or bs`,
		"name,bs,seconds,colour\n":       `t.csv:1: unknown column "colour"`,
		"name,bs,seconds,batch_size\n":   `t.csv:1: columns "bs" and "batch_size" mean the same`,
		"a,1,2\n" + header:               "t.csv:1: a row stands above the header on line 2",
		"title\n" + header + "\na,1.9,1": `t.csv:4: batch_size "1.9" is not a whole number`,
		header + "a,010,1":               `t.csv:2: batch_size "010" has a leading zero`,
		header + "a,0x10,1":              `t.csv:2: batch_size "0x10" is not a whole number`,
		header + "a,1.5e-3,1":            `t.csv:2: batch_size "1.5e-3" is not a whole number`,
		header + "a,1.000,1":             `t.csv:2: batch_size "1.000" may have a thousands separator`,
		header + "a,,1":                  "t.csv:2: batch_size is empty",
		header + "a,-4,1":                `t.csv:2: batch_size "-4" is negative`,
		header + "a,1,-4":                `t.csv:2: seconds "-4" is negative`,
		header + "a,1,NaN":               `t.csv:2: seconds "NaN" is not a decimal number`,
		header + "a,1,1e999":             `t.csv:2: seconds "1e999" is not a decimal number`,
		header + "a,1,\"1,500\"":         `t.csv:2: seconds "1,500" may have a thousands separator`,
		header + "a,1,500,2":             "t.csv:2: the row has 4 cells where the header has 3",
		header + "a,1":                   "t.csv:2: the row has 2 cells",
		header + "a,1,1\n\"b,1,1\n":      `t.csv:3: extraneous or missing "`,
		"," + header + "0,a,1,1":         "t.csv:2: column 1 has a value and no name",
		gzipped(t, clean)[:30]:           "unexpected EOF",

		header + "a,1.00000000000000000001,1": "is not a whole number",
		header + "a,99999999999999999999,1":   "is too large",
	} {
		if _, err := readAll(strings.NewReader(text), people); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", text, err, want)
		}
	}
}

func TestLineEndsWhereverAReadStops(t *testing.T) {
	const text = "a\r\nb\rc\r\r\nd\r"
	for _, source := range []io.Reader{strings.NewReader(text), iotest.OneByteReader(strings.NewReader(text))} {
		got, err := io.ReadAll(lineEnds{bufio.NewReader(source)})
		if err != nil || string(got) != "a\r\nb\nc\n\r\nd\n" {
			t.Errorf("got %q, %v", got, err)
		}
	}
}

func TestChoosesTheFullestHeader(t *testing.T) {
	options := Options{AllowUnknown: true, Headers: []Header{
		{Required: []string{"in", "out"}},
		{Required: []string{"time", "in", "out"}},
		{Required: []string{"time", "in", "out", "hash"}},
	}}
	for text, want := range map[string]int{"out,in,note": 0, ",note,in,out,time": 1, "hash;time;in;out": 2} {
		rows, err := NewReader(strings.NewReader(text), "t.csv", options)
		if err != nil || rows.Header() != want {
			t.Errorf("%q: %v; want header %d", text, err, want)
		}
	}
}

// endless repeats some text for ever, so a test of a limit ends only if the limit holds.
type endless struct {
	text string
	at   int
}

func (e *endless) Read(p []byte) (int, error) {
	n := copy(p, e.text[e.at:])
	e.at = (e.at + n) % len(e.text)
	return n, nil
}

func TestLimits(t *testing.T) {
	for _, c := range []struct {
		start, then, want string
		maxBytes          int64
	}{
		{"", "x", "longer than the limit of 1 MiB", 0},
		{"", "title\n", "no header", 0},
		{clean, "x", "t.csv:4: a row is longer than the limit of 1 MiB", 0},
		{clean + `"`, "a,1,1\n", "t.csv:4: a row is longer than the limit of 1 MiB", 0},
		{clean, "a,1,1\n", "t.csv: larger than the limit of 0.5 MiB", 1 << 19},
	} {
		options := people
		options.MaxBytes = c.maxBytes
		_, err := readAll(io.MultiReader(strings.NewReader(c.start), &endless{text: strings.Repeat(c.then, 4096)}), options)
		if err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%q then %q: got %v, want %s", c.start, c.then, err, c.want)
		}
	}
	longest := clean + strings.Repeat("x", MaxLineBytes-5) + ",1,1\n"
	options := people
	options.MaxBytes = int64(len(longest))
	if _, err := readAll(strings.NewReader(longest), options); err != nil {
		t.Errorf("a file right at both limits: %v", err)
	}
}

func FuzzReader(f *testing.F) {
	f.Add(clean)
	f.Add("\ufefftitle\nseconds;bs;name;\n0,5;\"1\";a;\n")
	f.Fuzz(func(t *testing.T, text string) {
		if _, err := readAll(strings.NewReader(text), people); err != nil {
			if fault, ok := errors.AsType[*Error](err); !ok || fault.File != "t.csv" {
				t.Errorf("%v does not name the file", err)
			}
		}
	})
}

func FuzzNumbers(f *testing.F) {
	for _, seed := range []string{"128", "128.0", "1,0", "010", "1e3", "-0", ".5"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		want, refused := strconv.ParseFloat(strings.Replace(text, ",", ".", 1), 64)
		if n, err := ParseWhole(text); err == nil && (refused != nil || float64(n) != want) {
			t.Errorf("ParseWhole(%q) = %d", text, n)
		}
		if x, err := ParseFloat(text); err == nil && (x != want || math.Signbit(x) || math.IsInf(x, 0)) {
			t.Errorf("ParseFloat(%q) = %g", text, x)
		}
	})
}

func BenchmarkReader(b *testing.B) {
	for name, count := range map[string]int{"1x": 20_000, "10x": 200_000} {
		text := "name,batch_size,seconds\n" + strings.Repeat("request,4808,1234.052\n", count)
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				rows, err := NewReader(strings.NewReader(text), "t.csv", people)
				for err == nil && rows.Next() {
					_, _ = rows.Int(1), rows.Float(2)
				}
				if err != nil || rows.Err() != nil {
					b.Fatal(err, rows)
				}
			}
			b.ReportMetric(float64(b.Elapsed())/float64(b.N*count), "ns/row")
		})
	}
}
