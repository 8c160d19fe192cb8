// Package hlsmi lists Intel Gaudi cards and reads their memory through the hl-smi command, so that
// a program needs no Habana library to build or to start.
package hlsmi

import (
	"bytes"
	"cmp"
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

// fields are what hl-smi is asked for, in the order of its columns.
var fields = []string{"index", "module_id", "name", "uuid", "memory.total", "memory.used"}

// notReported stands for a number that hl-smi gives as N/A.
const notReported = -1

// List returns every card of the machine. hl-smi can hang on a faulty card, so give ctx a deadline.
func List(ctx context.Context) ([]Card, error) {
	cmd := exec.CommandContext(ctx, "hl-smi", "-Q", strings.Join(fields, ","), "-f", "csv,noheader,nounits")
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	cmd.WaitDelay = time.Second // in case a child of hl-smi keeps its output open
	stdout, err := cmd.Output()
	said := strings.TrimSpace(stderr.String() + string(stdout))
	lower := strings.ToLower(said)
	switch {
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
	rows.TrimLeadingSpace = true
	rows.FieldsPerRecord = len(fields)
	var cards []Card
	for {
		row, err := rows.Read()
		if errors.Is(err, io.EOF) {
			return cards, nil
		}
		if err != nil {
			return nil, fmt.Errorf("read hl-smi's output: %w", err)
		}
		card, err := parseCard(row)
		if err != nil {
			line, _ := rows.FieldPos(0)
			return nil, fmt.Errorf("read hl-smi's output: line %d: %w", line, err)
		}
		cards = append(cards, card)
	}
}

func parseCard(row []string) (Card, error) {
	index, indexErr := parseNumber(row, 0)
	module, moduleErr := parseNumber(row, 1)
	totalMiB, totalErr := parseNumber(row, 4)
	usedMiB, usedErr := parseNumber(row, 5)
	if err := cmp.Or(indexErr, moduleErr, totalErr, usedErr); err != nil {
		return Card{}, err
	}
	card := Card{Index: index, Module: module, Name: row[2], UUID: row[3]}
	if usedMiB != notReported && usedMiB <= totalMiB {
		card.Memory = device.Memory{TotalBytes: int64(totalMiB) << 20, FreeBytes: int64(totalMiB-usedMiB) << 20}
	}
	return card, nil
}

// parseNumber reads one column. It allows a unit, although hl-smi was asked for none.
func parseNumber(row []string, column int) (int, error) {
	cell := strings.TrimSuffix(strings.TrimSpace(row[column]), " MiB")
	if strings.Trim(cell, "[]") == "N/A" {
		return notReported, nil
	}
	n, err := strconv.ParseUint(cell, 10, 31)
	if err != nil {
		return 0, fmt.Errorf("%s is %.40q, want a whole number", fields[column], cell)
	}
	return int(n), nil
}
