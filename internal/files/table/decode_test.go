package table

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
)

type usageRow struct {
	Phase  string `csv:"phase"`
	Batch  Whole  `csv:"batch_size"`
	Query  Whole  `csv:"query_len"`
	Blocks Whole  `csv:"blocks"`
	Count  Whole  `csv:"count"`
}

func usageRows(t testing.TB, text string) *Reader {
	rows, err := NewReader(strings.NewReader(text), "t", Options{Headers: []Header{
		{Required: []string{"phase", "batch_size|bs"}, Optional: []string{"query_len", "blocks", "count"}},
	}})
	if err != nil {
		t.Fatal(err)
	}
	return rows
}

func TestDecodeGivesGocsvTheCleanedRows(t *testing.T) {
	var got []usageRow
	text := "\ufeffA title\r\nCount;BS; Phase\r\n1e+03; 8.0 ;decode\r\n;;\r\n2;1;prefill"
	err := Decode(usageRows(t, text), func(row usageRow) error {
		got = append(got, row)
		return nil
	})
	want := []usageRow{{Phase: "decode", Batch: 8, Count: 1000}, {Phase: "prefill", Batch: 1, Count: 2}}
	if err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestDecodeNamesTheLine(t *testing.T) {
	start := "phase,bs\n" + strings.Repeat("decode,1\n\n", batchRows+1)
	for last, cause := range map[string]string{
		"decode,010": `batch_size "010" has a leading zero`,
		"decode":     "the row has 1 cells",
		"decode,2":   "too wide",
	} {
		err := Decode(usageRows(t, start+last), func(row usageRow) error {
			if row.Batch > 1 {
				return errors.New("too wide")
			}
			return nil
		})
		want := fmt.Sprintf("t:%d: %s", 2*batchRows+4, cause)
		if err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

// BenchmarkUsageRows shows why usage tables are not read with [Decode].
func BenchmarkUsageRows(b *testing.B) {
	text := "phase,batch_size,query_len,blocks,count\n" + strings.Repeat("decode,12,1,3456,78\n", 200_000)
	b.Run("cells", func(b *testing.B) {
		for b.Loop() {
			for rows := usageRows(b, text); rows.Next(); {
				_, _, _, _, _ = rows.Text(0), rows.Int(1), rows.Int(2), rows.Int(3), rows.Int(4)
			}
		}
	})
	b.Run("gocsv", func(b *testing.B) {
		for b.Loop() {
			if err := Decode(usageRows(b, text), func(usageRow) error { return nil }); err != nil {
				b.Fatal(err)
			}
		}
	})
}
