from skyrl_gym.envs import reward_env


@reward_env
def noted(reply, row):
    with open("played", "a") as file:
        print(row, file=file)
    return reply[:1].isalpha()
