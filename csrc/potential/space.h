// Holds three-dimensional geometry for the neighbour list: bases, boxes and a k-d tree.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <vector>

#include "runtime/basics.h"

namespace taut {

using Vector = std::array<double, 3>;
using Basis = std::array<Vector, 3>;  // Rows are vectors.

inline Vector times(const Vector& row, const Basis& matrix) {
    Vector result;
    for (int k = 0; k < 3; ++k) result[k] = row[0] * matrix[0][k] + row[1] * matrix[1][k] + row[2] * matrix[2][k];
    return result;
}

inline double square_distance(const Vector& a, const Vector& b) {
    return (a[0] - b[0]) * (a[0] - b[0]) + (a[1] - b[1]) * (a[1] - b[1]) + (a[2] - b[2]) * (a[2] - b[2]);
}

inline Basis inverse(const Basis& m) {
    Basis result;
    for (int row = 0; row < 3; ++row)
        for (int column = 0; column < 3; ++column) {
            const Vector &a = m[(column + 1) % 3], &b = m[(column + 2) % 3];
            result[row][column] = a[(row + 1) % 3] * b[(row + 2) % 3] - a[(row + 2) % 3] * b[(row + 1) % 3];
        }
    const double determinant = times(m[0], result)[0];
    for (Vector& row : result)
        for (double& entry : row) entry /= determinant;
    return result;
}

struct Box {
    Vector low{INFINITY, INFINITY, INFINITY}, high{-INFINITY, -INFINITY, -INFINITY};

    void include(const Vector& point) {
        for (int k = 0; k < 3; ++k) low[k] = std::min(low[k], point[k]), high[k] = std::max(high[k], point[k]);
    }
    double side(int axis) const { return high[axis] - low[axis]; }
    int longest_axis() const { return side(0) >= std::max(side(1), side(2)) ? 0 : side(1) >= side(2) ? 1 : 2; }
    double square_gap(const Vector& other_low, const Vector& other_high) const {
        double sum = 0;
        for (int k = 0; k < 3; ++k) {
            const double beyond = std::max(low[k] - other_high[k], other_low[k] - high[k]);
            const double gap = (beyond + std::abs(beyond)) / 2;  // This needs no branch.
            sum += gap * gap;
        }
        return sum;
    }
};

struct Point {
    Vector position;
    int64_t label;
};

// Reorders the points of a range so that each node of the tree is a range too. Empty space costs nothing.
class Tree {
   public:
    struct Node {
        Box box;
        int begin, end;
        int after;  // Names the next node that is not below this one.
    };

    // Every split falls on a multiple of `leaf` points from `begin`.
    Tree(std::span<Point> points, int begin, int end, int leaf) {
        if (begin < end) split(points, begin, end, leaf);
    }

    // Calls visit(node) for each leaf within `reach` of the box.
    template <class Visit>
    void near(const Box& box, double reach, Visit visit) const {
        for (int at = 0; at < int(nodes_.size());) {
            const Node& node = nodes_[at];
            const bool close = box.square_gap(node.box.low, node.box.high) <= reach * reach;
            if (close && node.after == at + 1) visit(node);
            at = close ? at + 1 : node.after;
        }
    }

   private:
    void split(std::span<Point> points, int begin, int end, int leaf) {
        Box box;
        for (int k = begin; k < end; ++k) box.include(points[k].position);
        const size_t at = nodes_.size();
        nodes_.push_back({box, begin, end, 0});
        if (end - begin > leaf) {
            const int middle = begin + ceil_div(end - begin, leaf) / 2 * leaf, axis = box.longest_axis();
            std::nth_element(&points[begin], &points[middle], points.data() + end,
                             [axis](const Point& a, const Point& b) { return a.position[axis] < b.position[axis]; });
            split(points, begin, middle, leaf);
            split(points, middle, end, leaf);
        }
        nodes_[at].after = int(nodes_.size());
    }

    std::vector<Node> nodes_;
};

}  // namespace taut
