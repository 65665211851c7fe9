"""Aligns a query with a logged thumbnail, by the inverse compositional Lucas-Kanade method, and correlates them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import map_coordinates

from .descriptors import Plane, blur_plane

type Affine = NDArray[np.float64]  # (3, 3): from the query's (row, column, 1) to the logged thumbnail's

_FULL_COVERAGE = 0.8
_MARGIN = 2  # the features of a query's outer pixels depend on where it was cropped
_MAX_DISTORTION, _MIN_IMPROVEMENT, _RESIDUAL_SIGMA = 0.3, 0.005, 1.5


class Alignment(NamedTuple):
    """The correlation of two planes where they overlap, and the fraction of the query that lies there."""

    similarity: float
    coverage: float
    transform: Affine

    @property
    def score(self) -> float:
        """The similarity, reduced if much of the query lies outside the logged thumbnail."""
        return self.similarity * min(self.coverage / _FULL_COVERAGE, 1)


@dataclass(frozen=True, eq=False)
class Aligner:
    """Compares the features of one query with those of logged thumbnails."""

    features: Plane

    @cached_property
    def _points(self) -> NDArray[np.float64]:
        rows, columns = (np.indices(self.features.shape)[:, _MARGIN:-_MARGIN, _MARGIN:-_MARGIN]).reshape(2, -1)
        return np.stack([rows, columns, np.ones(len(rows))])

    @cached_property
    def _values(self) -> Plane:
        return self.features[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN].ravel()

    @cached_property
    def _jacobian(self) -> NDArray[np.float64]:
        gradients = np.array(np.gradient(self.features))[:, _MARGIN:-_MARGIN, _MARGIN:-_MARGIN].reshape(2, 1, -1)
        return (gradients * self._points).reshape(6, -1)

    def align(self, logged: Plane, transform: Affine, step_count: int) -> Alignment:
        """Return the best alignment with the features `logged` within `step_count` refinements of `transform`."""
        best = Alignment(0.0, 0.0, transform)
        for step in range(step_count + 1):
            warped, is_inside = self._warp_features(logged, transform)
            values = self._values * is_inside
            query_norm, logged_norm = float(np.linalg.norm(values)), float(np.linalg.norm(warped))
            if min(query_norm, logged_norm) < 1e-3:
                break
            if (similarity := float(values @ warped) / (query_norm * logged_norm)) <= best.similarity:
                break
            has_converged = similarity < best.similarity + _MIN_IMPROVEMENT
            best = Alignment(similarity, float(is_inside.mean()), transform)
            if step == step_count or has_converged:
                break
            jacobian, residual = self._jacobian * is_inside, warped * (query_norm / logged_norm) - values
            update = np.linalg.solve(jacobian @ jacobian.T + np.eye(6), jacobian @ residual)
            transform = transform @ np.linalg.inv(np.eye(3) + np.append(update, [0, 0, 0]).reshape(3, 3))
            if np.abs(transform[:2, :2] - transform[:2, :2].round()).max() > _MAX_DISTORTION:
                break
        return best

    def compute_peak_residual(self, logged: Plane, transform: Affine) -> float:
        """Return the highest local energy of the query that `logged` does not explain with a non-negative gain.

        Blur, compression and clipping only remove detail. A similar picture with another face or symbol adds some.
        """
        query = self.features[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN]
        warped, is_inside = self._warp_features(logged, transform)
        warped = warped.reshape(query.shape)
        products = (query * query * is_inside.reshape(query.shape), query * warped, warped * warped)
        energy, covariance, logged_energy = (blur_plane(product, _RESIDUAL_SIGMA) for product in products)
        return float((energy - covariance.clip(0) ** 2 / (logged_energy + 1e-3)).max())

    def _warp_features(self, logged: Plane, transform: Affine) -> tuple[Plane, NDArray[np.bool_]]:
        """Return `logged` at the query's points, with zero outside it, and which points are inside."""
        coordinates = transform[:2] @ self._points
        is_inside = ((coordinates >= 0) & (coordinates <= np.array(logged.shape)[:, None] - 1)).all(axis=0)
        return map_coordinates(logged, coordinates, order=1, prefilter=False), is_inside
