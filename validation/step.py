"""Training steps of a small network. It prints the last loss."""

import sys

import torch

torch.manual_seed(1)
layers = [torch.nn.Linear(1024, 4096), torch.nn.ReLU(), torch.nn.Linear(4096, 4096), torch.nn.ReLU()]
model = torch.nn.Sequential(*layers, torch.nn.Linear(4096, 16)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batch, labels = torch.randn(1024, 1024), torch.randint(16, (1024,)).cuda()
for _ in range(int(sys.argv[1])):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(batch.cuda()), labels)
    loss.backward()
    optimizer.step()
print(f"{loss.item():.3f}")
