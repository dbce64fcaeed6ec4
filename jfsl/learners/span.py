"""provisional"""
import jax.numpy as jnp, jax
from jfsl.learners import head
from jfsl.learners.base import *
from jfsl.learners.published import *
def params_for(task, block="library"): return published_params(task, block)._replace(hidden=64, lr=1e-2, steps=100)
def fit(params,key,support,labels,mask):
    L=jnp.linalg.cholesky(support+1e-4*jnp.trace(support)/len(support)*jnp.eye(len(support)))
    h=head.fit(params,key,L,labels,mask)
    return h._replace(w1=jax.scipy.linalg.solve_triangular(L.T,h.w1))
LEARNER=Learner(fit,head.score,params_for,"products")
