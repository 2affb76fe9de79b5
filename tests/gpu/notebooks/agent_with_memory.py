"""An agent holds its device, nets and replay memory. It trains in the kernel."""
# %%
import collections, random, torch
from torch import nn
random.seed(0); torch.manual_seed(0)
Transition = collections.namedtuple("Transition", "state reward")
class Agent:
    def __init__(self):
        self.device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
        self.net, self.target = nn.Linear(3, 1).to(self.device), nn.Linear(3, 1).to(self.device)
        self.opt = torch.optim.RMSprop(self.net.parameters())
        self.memory, self.steps = collections.deque(maxlen=12), 0
    def act(self):
        state = torch.tensor([[random.random() for _ in range(3)]], device=self.device)
        self.memory.append(Transition(state, self.target(state).detach()))
        batch = Transition(*zip(*random.sample(self.memory, min(4, len(self.memory)))))
        self.opt.zero_grad()
        (self.net(torch.cat(batch.state)) - torch.cat(batch.reward)).square().mean().backward()
        self.opt.step(); self.steps += 1
# %%
agent = Agent()
# %%
for _ in range(8):
    agent.act()
# %%
for episode in range(20):
    agent.act(); tick()
report(agent.net.state_dict(), agent.steps, agent.net.weight.device.type)
