// Package hlsmi lists Intel Gaudi cards and reads their memory through the hl-smi command, so that
// a program needs no Habana library to build or to start.
package hlsmi

import (
	"bytes"
	"context"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"strconv"
	"strings"
	"time"

	"github.com/bucketwarm/bucketwarm/device"
)

// ErrUnavailable is wrapped by the error of a machine with no hl-smi or no driver.
var ErrUnavailable = errors.New("hl-smi is not available")

// Card is one Gaudi card.
type Card struct {
	Index int `json:"index"`
	// Module is what HABANA_VISIBLE_MODULES selects by, and need not equal Index. It is -1 for a
	// card that has none.
	Module int    `json:"module"`
	Name   string `json:"name"`
	UUID   string `json:"uuid"`
	// Memory is zero if the card does not report it.
	device.Memory
}

const fields = "index,module_id,name,uuid,memory.total,memory.used"

// List returns every card of the machine. hl-smi can hang on a faulty card, so give ctx a deadline.
func List(ctx context.Context) ([]Card, error) {
	cmd := exec.CommandContext(ctx, "hl-smi", "-Q", fields, "-f", "csv,noheader,nounits")
	var stderr bytes.Buffer
	cmd.Stderr, cmd.WaitDelay = &stderr, time.Second
	stdout, err := cmd.Output()
	said := strings.TrimSpace(stderr.String() + string(stdout))
	switch lower := strings.ToLower(said); {
	case errors.Is(err, exec.ErrNotFound):
		return nil, fmt.Errorf("%w: it is not in PATH", ErrUnavailable)
	case strings.Contains(lower, "driver") && strings.Contains(lower, "not loaded"):
		return nil, fmt.Errorf("%w: no Gaudi driver is loaded", ErrUnavailable)
	case err != nil && ctx.Err() != nil:
		return nil, fmt.Errorf("run hl-smi: %w", ctx.Err())
	case err != nil:
		return nil, fmt.Errorf("run hl-smi: %w: %.200q", err, said)
	}
	return parse(stdout)
}

func parse(output []byte) ([]Card, error) {
	rows := csv.NewReader(bytes.NewReader(output))
	rows.TrimLeadingSpace, rows.FieldsPerRecord = true, strings.Count(fields, ",")+1
	var cards []Card
	for {
		row, err := rows.Read()
		if errors.Is(err, io.EOF) {
			return cards, nil
		} else if err != nil {
			return nil, fmt.Errorf("read hl-smi's output: %w", err)
		}
		number := func(column int) int {
			cell := strings.TrimSuffix(strings.TrimSpace(row[column]), " MiB")
			if strings.Trim(cell, "[]") == "N/A" {
				return -1
			}
			n, notNumber := strconv.ParseUint(cell, 10, 31)
			if notNumber != nil {
				line, _ := rows.FieldPos(column)
				err = fmt.Errorf("read hl-smi's output: line %d: %s is %.40q, want a whole number", line, strings.Split(fields, ",")[column], cell)
			}
			return int(n)
		}
		card := Card{Index: number(0), Module: number(1), Name: row[2], UUID: row[3]}
		if total, used := int64(number(4)), int64(number(5)); 0 <= used && used <= total {
			card.Memory = device.Memory{TotalBytes: total << 20, FreeBytes: (total - used) << 20}
		}
		if err != nil {
			return nil, err
		}
		cards = append(cards, card)
	}
}
