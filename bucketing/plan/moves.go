package plan

import "slices"

// pick chooses a bucket evenly from all layers.
func (s *search) pick(l layout) (layerIndex, pointIndex int) {
	pointIndex = s.rng.IntN(l.graphs())
	for pointIndex >= len(l[layerIndex].points) {
		pointIndex -= len(l[layerIndex].points)
		layerIndex++
	}
	return layerIndex, pointIndex
}

// stride is a distance along an axis of n cells: mostly short, now and then long.
func (s *search) stride(n int32) int32 {
	u := s.rng.Float64()
	return 1 + int32(float64(n)*u*u*u*u/3)
}

func (s *search) near(v, last int32) int32 {
	if s.rng.IntN(2) == 0 {
		return max(1, v-s.stride(last))
	}
	return min(last, v+s.stride(last))
}

// insert adds a bucket a little below an existing one, so that it splits that one's traffic.
func (s *search) insert(l layout) bool {
	i, j := s.pick(l)
	layer := s.edit(l, i)
	b := point{x: layer.points[j].x, y: layer.points[j].y}
	lower := func(v, last int32) int32 { return max(1, v-s.stride(last)-s.stride(last)) }
	switch s.rng.IntN(4) {
	case 0:
		b.x = lower(b.x, layer.lastX())
	case 1:
		b.x, b.y = lower(b.x, layer.lastX()), lower(b.y, layer.lastY())
	case 2:
		b.y = lower(b.y, layer.lastY())
	default:
		b.y = 1 + s.rng.Int32N(b.y)
	}
	layer.points = append(layer.points, b)
	return layer.at(b.x, b.y).legal
}

// change makes one random change that keeps the number of buckets, and reports whether it is legal.
func (s *search) change(l layout) bool {
	i, j := s.pick(l)
	if l[i].points[j].pinned {
		return false
	}
	layer := s.edit(l, i)
	b := &layer.points[j]
	switch move := s.rng.IntN(10); {
	case move < 2: // anywhere else, in any phase
		if !s.insert(l) {
			return false
		}
		layer.points = slices.Delete(layer.points, j, j+1)
		return true
	case move < 5: // its whole row
		from, to := b.x, s.near(b.x, layer.lastX())
		for k := range layer.points {
			if b := &layer.points[k]; b.x == from && !b.pinned {
				if b.x = to; !layer.at(b.x, b.y).legal {
					return false
				}
			}
		}
		return from != to
	case move < 6: // into the row of another
		b.x, b.y = layer.points[s.rng.IntN(len(layer.points))].x, s.near(b.y, layer.lastY())
	case move < 7:
		b.x, b.y = s.near(b.x, layer.lastX()), b.y+int32(s.rng.IntN(2))*(s.near(b.y, layer.lastY())-b.y)
	default:
		b.y = s.near(b.y, layer.lastY())
	}
	return layer.at(b.x, b.y).legal
}

// resize adds or removes a bucket or a whole row, and reports whether that is legal.
func (s *search) resize(l layout) bool {
	move := s.rng.IntN(8)
	if move < 3 {
		return s.insert(l)
	}
	i, j := s.pick(l)
	layer := s.edit(l, i)
	b := layer.points[j]
	if move < 7 {
		layer.points = slices.DeleteFunc(layer.points, func(o point) bool { return !o.pinned && o.x == b.x && (o.y == b.y || move == 6) })
		return len(layer.points) > 0
	}
	x := s.near(b.x, layer.lastX())
	for _, o := range layer.points {
		if o.x == b.x && (o.y == 1 || o.y == b.y) {
			if layer.points = append(layer.points, point{x: x, y: o.y}); !layer.at(x, o.y).legal {
				return false
			}
		}
	}
	return true
}
